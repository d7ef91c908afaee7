"""Translates a trainer's log files into events."""
