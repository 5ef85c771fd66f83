"""From a model and settings to a plan, and from the plan to a quantized model."""
