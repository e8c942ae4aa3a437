"""Stores what the forgetting tracker found, and runs the sequential experiment of the paper's Appendix B.1."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.attacks import PGD
from ams_addon.forgetting import ForgettingTracker, forgetting_scores
from ams_addon.isolation import forked_randomness
from ams_addon.methods import PGDAT
from ams_addon.training import Batches, Pool, Schedule, Trainer
from ams_addon.training.checkpoint import check_version, load_tensors, save_tensors

FORGETTING_VERSION = 1
_EMBEDDED_PER_STAGE = 400


def save_forgetting(tracker: ForgettingTracker, folder: Path) -> None:
    matrix = tracker.matrix()
    content = {
        "version": FORGETTING_VERSION,
        "stage_ends": tracker.stage_ends,
        "sizes": [len(y) for _, y in tracker.sets],
        "matrix": matrix,
        "scores": forgetting_scores(matrix),
        "forgotten": tracker.forgotten(),
        "stage_outputs": [  # each stage's examples as the model saw them at that stage's end, for t-SNE
            (row[-1][:_EMBEDDED_PER_STAGE].clone(), y[:_EMBEDDED_PER_STAGE].clone())
            for row, (_, y) in zip(tracker.logits, tracker.sets, strict=True)
        ],
    }
    save_tensors(content, folder / "forgetting.pt")


def load_forgetting(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / "forgetting.pt").exists():
        return None
    content = load_tensors(path)
    check_version(content.get("version"), FORGETTING_VERSION, path)
    return content


def sequential_accuracy(
    build: Callable[[], nn.Module], sets: list[tuple[Tensor, Tensor]], epochs: int, device: torch.device
) -> list[list[float]]:
    """Train one fresh model on each set in turn, with no attack, and score the sets so far after each."""
    with forked_randomness(0):
        model = build().to(device)
    matrix = []
    for stage, (x, y) in enumerate(sets):
        Trainer(
            model,
            PGDAT(PGD(steps=0, start="clean")),
            optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4),
            batches=Batches(Pool(x, y)),
            epochs=epochs,
            schedule=Schedule("cosine"),
        ).fit()
        with torch.no_grad():
            model.eval()
            guesses = [
                torch.cat([model(c.to(device)).argmax(1).cpu() for c in x.split(256)]) for x, _ in sets[: stage + 1]
            ]
        matrix.append([(guess == y).float().mean().item() for guess, (_, y) in zip(guesses, sets, strict=False)])
    return matrix
