"""Pure decisions: the first plan, and the next one after a failure."""
