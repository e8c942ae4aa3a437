"""A model to use: a RobustBench submission, a portable file, or predictions."""
