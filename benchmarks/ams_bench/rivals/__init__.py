"""The methods that the AMS paper compares itself with. Each is one part, for PGD-AT or TRADES alike."""
