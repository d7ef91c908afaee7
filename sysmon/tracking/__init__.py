"""Tracks the state of runs, ranks and launchers from their events."""
