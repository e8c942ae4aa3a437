"""`ams demo`: the whole product in a minute or two, offline, on scikit-learn's digits."""

from pathlib import Path

from ams_bench.config import make_config
from ams_bench.data import load_dataset
from ams_bench.evaluating import Protocol, evaluate_run
from ams_bench.recipes import resolve
from ams_bench.training import train


def run_demo(out: Path) -> list[Path]:
    """Train with and without AMS, attack both, and return the runs' folders."""
    dataset, folders = load_dataset("digits"), []
    for name, recipe in (("without-ams", "digits-pgd"), ("with-ams", "digits-pgd-ams")):
        run = train(make_config(resolve(recipe)), out / name, dataset)
        evaluate_run(run, Protocol(attacks=("pgd20", "cw20", "fast")), dataset)
        folders.append(run.folder)
    return folders
