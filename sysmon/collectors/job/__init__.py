"""Collectors of a job's metrics: its process tree, its resource limits and its GPUs."""
