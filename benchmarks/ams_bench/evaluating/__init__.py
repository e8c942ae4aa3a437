"""`ams eval` and `ams import`: what to evaluate, on which images, and how."""
