"""The terminal dashboard of `sysmon top`."""
