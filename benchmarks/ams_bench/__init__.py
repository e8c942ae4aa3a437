"""The `ams` command: the experiments that people run."""
