"""What the launcher keeps outside its own process."""
