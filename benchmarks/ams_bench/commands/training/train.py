"""`ams train`."""

from ams_bench.commands.options import Assignments, Data, Out, RecipeName, resumable


def command(recipe: RecipeName, out: Out, data: Data = None, assignments: Assignments = None) -> None:
    """Train a recipe. For several GPUs: torchrun --nproc-per-node N -m ams_bench train ..."""
    from ams_bench.recipes.pieces import read_recipe

    chosen = read_recipe(recipe, assignments or [])  # a typing slip is reported before torch loads

    from ams_bench.training.configuring import configure
    from ams_bench.training.job import train

    with resumable():
        train(configure(chosen.with_values({"data": data} if data else {}), out), out)
