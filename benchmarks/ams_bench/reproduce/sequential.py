"""The sequential experiment of the AMS paper's Appendix B.1."""

import torch
from torch import Tensor, nn

from ams_addon.attacks import PGD
from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import predict_in_chunks
from ams_addon.forgetting import ForgettingTracker
from ams_addon.isolation import eval_mode, forked_randomness
from ams_addon.methods import PGDAT
from ams_addon.storage.checkpoint import WRITE_ONCE, Checkpoint
from ams_addon.training import Batches, Pool, Schedule, Trainer
from ams_bench.devices import start_device
from ams_bench.runs.folder import Run
from ams_bench.runs.record import read_json, write_json


def sequential_accuracy(run: Run) -> list[list[float]]:
    """Train one fresh model on each stage's adversarial examples in turn, and score the stages so far after each.

    The run must have tracked forgetting. The matrix is kept in its folder.
    """
    path = run.folder / "sequential.json"
    if not path.exists():
        state = Checkpoint(run.folder).load()
        if state is None:
            raise UserError(f"{run.folder} has lost checkpoint.pt, which held each stage's examples.")
        sets = list(state["parts"][ForgettingTracker.key][WRITE_ONCE].values())
        with forked_randomness(0):
            model = run.weights("final").spec.build().to(start_device())
        matrix = []
        for stage, (x, y) in enumerate(sets, 1):
            _train_without_attack(model, x, y, epochs=max(1, run.config.epochs // len(sets)))
            matrix.append([_accuracy(model, *examples) for examples in sets[:stage]])
        write_json(path, {"matrix": matrix})
    return read_json(path)["matrix"]


def _train_without_attack(model: nn.Module, x: Tensor, y: Tensor, epochs: int) -> None:
    Trainer(
        model,
        PGDAT(PGD(steps=0, start="clean")),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4),
        batches=Batches(Pool(x, y)),
        epochs=epochs,
        schedule=Schedule("cosine"),
    ).fit()


def _accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    with eval_mode(model):
        logits = predict_in_chunks(model, x, batch_size=256, device=start_device())
    return (logits.argmax(1).cpu() == y).float().mean().item()
