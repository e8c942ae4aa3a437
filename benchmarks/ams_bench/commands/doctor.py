"""`ams doctor`."""

import typer


def command() -> None:
    """Show versions and devices, and find broken installs of our peers."""
    from ams_bench import installation

    for name, value in installation.describe():
        print(f"{name:32}{value}")
    for line in installation.advice():
        print(f"\nnote: {line}")
    faults = list(installation.faults())
    for fault in faults:
        print(f"\nproblem: {fault.description}\n   cure: {fault.cure}")
    if faults:
        raise typer.Exit(1)
    print("\nNo problems found.")
