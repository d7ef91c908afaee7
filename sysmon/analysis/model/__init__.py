"""The state of a run that the analyzers and the rules read."""
