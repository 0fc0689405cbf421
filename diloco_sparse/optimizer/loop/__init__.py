"""The side that faces the training loop: the live model and the inner optimizers."""
