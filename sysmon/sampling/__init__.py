"""Combines the collectors' samples into snapshots."""
