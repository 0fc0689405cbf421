"""What a model is published as: the names, tensors and files that its loaders expect."""
