"""Events, as text or JSON."""
