"""Looks on in someone else's loop: which passes of the model lie behind a loss, and whether the script has resumed."""
