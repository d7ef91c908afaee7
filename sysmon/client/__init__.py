"""The client that runs in the trainer's process. It starts no thread and installs no signal handler."""
