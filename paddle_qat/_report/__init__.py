"""What quantization did to a model, where it hurts, and which bits to choose."""
