"""Export of models to ONNX and to Paddle inference models."""
