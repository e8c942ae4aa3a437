"""The commands that measure and report."""
