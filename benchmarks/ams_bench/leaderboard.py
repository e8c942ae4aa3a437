"""Whether a result can stand on a RobustBench leaderboard, and where."""

import csv
import math
from importlib import resources

from ams_adapters.robustbench import Evaluation
from ams_addon.attacks.threat import format_radius, parse_number

CREDIT = "RobustBench (Croce et al., 2021), entries as of 2025-03-31"
STANDARD_RADII = {("cifar10", "Linf"): 8 / 255, ("cifar10", "L2"): 0.5, ("cifar100", "Linf"): 8 / 255}
STANDARD_RADII["imagenet", "Linf"] = 4 / 255
# So that CIFAR-10's test set is recognised in any file format and order.
CIFAR10_TEST_FINGERPRINT = "30d27fd9399aa004"


def why_not_comparable(result: Evaluation, dataset: str | None) -> str | None:
    """`dataset` names the published set whose whole test split was used, if any."""
    if dataset is None:
        return "it is not on the whole test set of a published data set"
    if (radius := STANDARD_RADII.get((dataset, result.norm))) is None:
        return f"RobustBench has no {result.norm} leaderboard for {dataset}"
    if not math.isclose(result.eps, radius, rel_tol=1e-6):
        return f"its radius is {format_radius(result.eps)}, not {format_radius(radius)}"
    if "autoattack" not in result.correct:
        return "standard AutoAttack was not run"
    return f"its figures are in doubt ({result.findings[0]})" if result.findings else None


def rank(result: Evaluation, dataset: str) -> tuple[int, int]:
    """The place that a comparable result would take, and the number of entries with it."""
    with resources.files("ams_bench").joinpath("leaderboard.csv").open(encoding="utf-8") as file:
        scores = [
            float(row["best_known_robust"])
            for row in csv.DictReader(file)
            if (row["dataset"], row["norm"]) == (dataset, result.norm)
            and math.isclose(parse_number(row["eps"]), result.eps, rel_tol=1e-6)
        ]
    return 1 + sum(score > round(100 * result.worst_case, 2) for score in scores), len(scores) + 1
