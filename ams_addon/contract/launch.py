"""How this process was started. It is known before torch loads."""

import os


def is_one_of_several_ranks() -> bool:
    """Whether `torchrun`, or its like, has started this process beside others."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1
