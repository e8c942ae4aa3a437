"""The entry point of `ams`. A fault that the user can mend is one line; a bug of ours keeps its traceback."""

import os
import sys
import warnings

from ams_adapters.extras import needs_extra
from ams_bench.output.errors import is_mendable, one_line


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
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
