"""`forgetting.pt`: what the forgetting tracker found."""

from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from ams_addon.forgetting import ForgettingTracker, forgetting_scores
from ams_addon.storage.files import check_version, load_tensors, save_tensors

FORGETTING_VERSION = 1
_EMBEDDED_PER_STAGE = 400


class ForgettingRecord(TypedDict):
    """See `ForgettingTracker`. `stage_outputs` holds each stage's (logits, labels) at that stage's end, for t-SNE."""

    version: int
    stage_ends: list[int]
    sizes: list[int]
    matrix: list[list[float]]
    scores: dict[str, float]
    forgotten: list[dict[str, Any]]
    stage_outputs: list[tuple[Tensor, Tensor]]


def save_forgetting(tracker: ForgettingTracker, folder: Path) -> None:
    """Store a finished tracker's findings in a run's folder."""
    matrix = tracker.matrix()
    few = slice(_EMBEDDED_PER_STAGE)
    stages = zip(tracker.logits, tracker.sets, strict=True)
    record = ForgettingRecord(
        version=FORGETTING_VERSION,
        stage_ends=tracker.stage_ends,
        sizes=[len(labels) for _, labels in tracker.sets],
        matrix=matrix,
        scores=forgetting_scores(matrix),
        forgotten=tracker.forgotten(),
        stage_outputs=[(logits[-1][few].clone(), labels[few].clone()) for logits, (_, labels) in stages],
    )
    save_tensors(record, folder / "forgetting.pt")


def load_forgetting(folder: Path) -> ForgettingRecord | None:
    """What `save_forgetting` stored, or None if the run was not tracked."""
    path = folder / "forgetting.pt"
    if not path.exists():
        return None
    record = load_tensors(path)
    check_version(record.get("version") if isinstance(record, dict) else None, FORGETTING_VERSION, path)
    return record
