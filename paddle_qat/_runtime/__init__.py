"""What sites do in a pass."""
