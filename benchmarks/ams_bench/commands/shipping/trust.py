"""`ams trust`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    model: Annotated[Path, Argument(help="A run, or a weights file of ours.")],
    show: Annotated[bool, Option("--show", help="Print the code, and trust nothing.")] = False,
) -> None:
    """Let the code that builds someone else's model run on this machine."""
    from ams_bench.output.tables import printable
    from ams_bench.runs.lineage import open_our_weights

    code = open_our_weights(model)[0].spec.code
    if code is None:
        print(f"{model} names no code.")
    elif show:
        heading = f"# {code.name}, with imports looked for first in {code.folder}"
        print("\n".join(map(printable, [heading, *(code.source or "").expandtabs().split("\n")])))
    else:
        print(f"{printable(code.trust().name)} may now run.")
