"""All that knows Paddle's insides."""
