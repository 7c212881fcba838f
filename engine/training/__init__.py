"""Training a model with Lightning."""
