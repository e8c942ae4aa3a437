"""Refuses, before reading it, what could not be held in memory."""

import os

MAX_SHARE_OF_MEMORY = 0.5


def check_fits(size: int, what: str) -> None:
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > MAX_SHARE_OF_MEMORY * memory:
        raise ValueError(
            f"{what} takes {size / 2**30:.1f} GiB, more than half of this machine's {memory / 2**30:.1f}. "
            "Save the images as class folders, which are streamed."
        )
