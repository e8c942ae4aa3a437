"""One line for a failure that the user can mend."""

import os
import sys
from typing import NoReturn

from ams_adapters.extras import MissingExtraError
from ams_addon.contract.errors import UserError

MENDABLE = (UserError, OSError, MissingExtraError, FloatingPointError)


def is_mendable(error: BaseException) -> bool:
    """Whether the cause is the user's input or machine, and not a bug of ours."""
    return isinstance(error, MENDABLE) or _is_out_of_memory(error)


def one_line(error: BaseException) -> str:
    """The message, with the file's name or the exception's type where that is needed to understand it."""
    if _is_out_of_memory(error):
        return "Out of memory. Use a smaller batch size or model; finished epochs and evaluation chunks are saved."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    message = " ".join(str(error).split())
    return message if is_mendable(error) else f"{type(error).__name__}: {message}"


def end_this_rank(status: object) -> NoReturn:
    """As `sys.exit`, but without any clearing up, which would wait for ranks that are waiting for this one."""
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status if isinstance(status, int) else 1)


def _is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    on_a_gpu = torch is not None and isinstance(error, torch.OutOfMemoryError)
    return on_a_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error)
