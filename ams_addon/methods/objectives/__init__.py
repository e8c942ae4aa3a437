"""The supervised base methods."""
