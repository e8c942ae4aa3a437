"""What the trainer checks as it goes: the contract, collapse, and held-out accuracy."""
