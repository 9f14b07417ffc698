"""The remedies. Each gives the next plan, or None where it cannot help or is not allowed."""
