"""The rates, and the optimiser that torch lacks."""
