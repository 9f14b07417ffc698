"""From a log to its cause, and the advice for it."""
