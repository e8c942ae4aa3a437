"""`ams train`: from a recipe to a configuration, its inputs, and a finished run."""
