"""What every entry point asks of options, labels and a model's output, and the error that it raises otherwise."""
