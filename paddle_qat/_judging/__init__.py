"""Judging a file by its task, against float and without labels."""
