"""`ams reproduce`: runs a paper's table, and sets our figures beside the printed ones."""
