"""From a captured program to the ``.pdmodel`` form, which alone Paddle runs on integers."""
