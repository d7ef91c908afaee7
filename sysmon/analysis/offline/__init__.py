"""Loads, merges and compares recorded runs."""
