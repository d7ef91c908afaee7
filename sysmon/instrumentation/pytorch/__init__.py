"""Observes loaders, backward passes and optimizers, and infers the structure of a training loop."""
