"""Collectors of GPU metrics."""
