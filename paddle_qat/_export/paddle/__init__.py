"""Paddle's two forms: ``.json``, and ``.pdmodel``, which alone it runs on integers."""
