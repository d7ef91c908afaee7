"""Observes a training from inside its process, without changing it."""
