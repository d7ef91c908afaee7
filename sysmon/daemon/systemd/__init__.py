"""Installs the systemd units and notifies systemd of the daemon's state."""
