"""The commands that put a model to use."""
