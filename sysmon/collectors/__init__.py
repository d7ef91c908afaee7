"""Collectors of host, job and GPU metrics. Each module reads one source, and fails independently."""
