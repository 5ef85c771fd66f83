"""``finetune``: accuracy back without labels or a training loop."""
