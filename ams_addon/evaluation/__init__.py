"""The evaluator, its results, the checks for masked gradients, and paired statistics."""
