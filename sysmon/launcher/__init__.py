"""Starts a command and its daemon for `sysmon run` and `sysmon start`."""
