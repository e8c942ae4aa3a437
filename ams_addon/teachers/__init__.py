"""One frozen teacher: copying someone else's model, verifying the copy and running it."""
