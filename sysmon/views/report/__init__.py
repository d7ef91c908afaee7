"""The self-contained HTML page of `sysmon report`."""
