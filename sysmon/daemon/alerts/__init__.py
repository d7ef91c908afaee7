"""Dispatches findings to the log and to the user's hook."""
