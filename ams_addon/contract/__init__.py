"""What every entry point asks of options, labels, logits and its launch, and the error that it raises otherwise."""
