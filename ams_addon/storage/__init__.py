"""What reaches the disk: atomic writes, format versions, checkpoints, the one digest and the record of provenance."""
