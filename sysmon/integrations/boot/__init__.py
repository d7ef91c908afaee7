"""`sysmon run` puts this directory on PYTHONPATH, so each module here is a top-level name in the trainer."""
