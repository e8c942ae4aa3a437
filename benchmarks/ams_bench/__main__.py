"""The entry point of `ams`. A fault that the user can mend is one line; a bug of ours keeps its traceback."""

import os
import sys
import traceback
import warnings

from ams_adapters.extras import needs_extra
from ams_addon.contract.launch import is_one_of_several_ranks
from ams_bench.output.errors import end_this_rank, is_mendable, one_line


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    try:
        _run_command()
    except SystemExit as stop:
        if stop.code and is_one_of_several_ranks():
            end_this_rank(stop.code)
        raise
    except BaseException:
        if is_one_of_several_ranks():
            end_this_rank(traceback.format_exc())
        raise


def _run_command() -> None:
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # what Apple's GPU lacks then runs on the CPU
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        with needs_extra("all"):
            from ams_bench.commands import app

            app(prog_name="ams")
    except Exception as error:
        if os.environ.get("AMS_DEBUG") or not is_mendable(error):
            raise
        sys.exit(f"error: {one_line(error)}")


if __name__ == "__main__":
    main()
