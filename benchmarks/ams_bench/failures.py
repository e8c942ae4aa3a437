"""One line for a failure that the user can mend."""

import sys

EXPECTED = (ValueError, OSError, ImportError, FloatingPointError, MemoryError)


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return (torch is not None and isinstance(error, torch.OutOfMemoryError)) or "can't allocate memory" in str(error)


def one_line(error: BaseException) -> str:
    if is_out_of_memory(error) or (isinstance(error, MemoryError) and not str(error)):
        return "Out of memory. Use a smaller batch size or model; finished epochs and evaluation chunks are saved."
    message = " ".join(str(error).split())
    return message if isinstance(error, EXPECTED) else f"{type(error).__name__}: {message}"
