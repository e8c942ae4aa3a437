"""What the command shows and hands over: progress, tables, TensorBoard, error lines and output files."""
