"""The built-in's ways, foreign checkpoints, and what earlier releases saved."""
