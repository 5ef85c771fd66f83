"""Saved inference models as trainable layers."""
