"""The daemon's Unix socket server."""
