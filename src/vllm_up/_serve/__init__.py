"""Runs a command: measures, hands each event to the policy, and carries out what comes back."""
