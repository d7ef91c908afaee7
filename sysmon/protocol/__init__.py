"""Definitions that the trainer and the daemon share."""
