"""`ams recipes`."""

from typing import Annotated

from typer import Argument


def command(name: Annotated[str | None, Argument(help="Show this recipe's every setting.")] = None) -> None:
    """List the recipes, or show one as YAML that `ams train` accepts."""
    import yaml

    from ams_bench.recipes.pieces import catalogue, read_recipe

    if name is None:
        print("\n".join(catalogue()))
        return
    recipe = read_recipe(name)

    from ams_bench.training.configuring import configure

    print(yaml.safe_dump(configure(recipe).settings(), sort_keys=False), end="")
