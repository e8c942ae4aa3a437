"""`ams doctor`."""

from typing import Annotated

import typer

Check = Annotated[bool, typer.Option("--check", help="Also run each accelerated path beside the plain one.")]


def command(check: Check = False) -> None:
    """Show versions and devices, and find broken installs of our peers."""
    from ams_bench import installation

    for name, value in installation.describe():
        print(f"{name:32}{value}")
    for line in installation.advice():
        print(f"\nnote: {line}")
    faults = list(installation.faults())
    for fault in faults:
        print(f"\nproblem: {fault.description}\n   cure: {fault.cure}")
    paths_are_sound = not check or _check_paths()
    if faults or not paths_are_sound:
        raise typer.Exit(1)
    print("\nNo problems found.")


def _check_paths() -> bool:
    """Print a Markdown table, a row at a time, so that even a crash leaves something to report."""
    from ams_bench.checking import HEADER, check_paths
    from ams_bench.devices import device_name, start_device
    from ams_bench.output.tables import Table

    device = start_device()
    print(f"\nOn {device_name(device)}:\n\n{Table(HEADER, []).markdown()}", end="", flush=True)
    all_sound = True
    for finding in check_paths(device):
        print(Table(HEADER, [finding.row()]).markdown_rows(), end="", flush=True)
        all_sound &= finding.is_sound
    return all_sound
