"""Pictures and arrays on disk as the inputs of a loaded model."""
