"""Public adapters that convert the callbacks of training frameworks to sysmon events."""
