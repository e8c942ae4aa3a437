"""Whether an evaluation follows a RobustBench leaderboard's protocol, and where it would stand."""

import csv
import math
from importlib import resources

from ams_addon.attacks.threat import format_radius
from ams_addon.contract.options import parse_number
from ams_addon.evaluation.result import Evaluation

CREDIT = "RobustBench (Croce et al., 2021), entries as of 2025-03-31"
STANDARD_RADII = {
    ("cifar10", "Linf"): 8 / 255,
    ("cifar10", "L2"): 0.5,
    ("cifar100", "Linf"): 8 / 255,
    ("imagenet", "Linf"): 4 / 255,
}
# So that CIFAR-10's test set is recognised in any file format and order.
CIFAR10_TEST_FINGERPRINT = "30d27fd9399aa004"


def usual_radius(norm: str, dataset: str = "cifar10") -> float:
    """That of the data set's leaderboard under this norm, or else of CIFAR-10's."""
    return STANDARD_RADII.get((dataset, norm), STANDARD_RADII["cifar10", norm])


def departure_from_protocol(result: Evaluation, dataset: str | None) -> str | None:
    """Why `result` cannot stand on a leaderboard, if so. `dataset` names the published set that it covers whole."""
    if dataset is None:
        return "it is not on the whole test set of a published data set"
    radius = STANDARD_RADII.get((dataset, result.norm))
    if radius is None:
        return f"RobustBench has no {result.norm} leaderboard for {dataset}"
    if not math.isclose(result.eps, radius, rel_tol=1e-6):
        return f"its radius is {format_radius(result.eps)}, not {format_radius(radius)}"
    if "autoattack" not in result.correct:
        return "standard AutoAttack was not run"
    return f"its figures are in doubt ({result.findings[0]})" if result.findings else None


def rank(result: Evaluation, dataset: str) -> tuple[int, int]:
    """The place that a result on the protocol would take, and the number of entries with it."""
    with resources.files("ams_adapters.robustbench").joinpath("leaderboard.csv").open(encoding="utf-8") as file:
        board = [row for row in csv.DictReader(file) if (row["dataset"], row["norm"]) == (dataset, result.norm)]
    at_radius = [row for row in board if math.isclose(parse_number(row["eps"]), result.eps, rel_tol=1e-6)]
    own_score = round(100 * result.worst_case, 2)
    ahead = sum(float(row["best_known_robust"]) > own_score for row in at_radius)
    return ahead + 1, len(at_radius) + 1
