"""The entry point of `ams`. A fault that the user can mend is one line, not a traceback."""

import os
import sys
import warnings

from ams_adapters.extras import needs_extra
from ams_bench.failures import EXPECTED, is_out_of_memory, one_line


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        with needs_extra("all"):
            from ams_bench.cli import app

            app(prog_name="ams")
    except (*EXPECTED, RuntimeError) as error:
        if os.environ.get("AMS_DEBUG") or not (isinstance(error, EXPECTED) or is_out_of_memory(error)):
            raise
        sys.exit(f"error: {one_line(error)}")


if __name__ == "__main__":
    main()
