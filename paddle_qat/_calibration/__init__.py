"""Setting ranges from data."""
