"""Collectors of host-wide metrics."""
