"""A run's folder, its typed records, and the results stored in it."""
