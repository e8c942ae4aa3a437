"""Accuracy on held-out images, by which the best checkpoint is chosen."""

import torch
from torch import Tensor

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.isolation import eval_mode
from ams_addon.training import ranks
from ams_addon.training.batches import as_floats
from ams_addon.training.engine import Engine


def validate(engine: Engine, x: Tensor, y: Tensor, threat: ThreatModel, batch_size: int) -> dict[str, float]:
    """Clean and PGD-20 accuracy. The attack is accelerated; the verdicts are float32."""
    device = next(engine.model.parameters()).device
    share = slice(ranks.rank(), None, ranks.world_size())
    images, labels = as_floats(x[share].to(device)), y[share].to(device)
    plain = Engine(engine.model, bf16=False, channels_last=False, compiled_batch=None)
    plain.channels_last = engine.channels_last  # set afterwards, so that no weight moves under a recorded graph

    def correct(inputs: Tensor, truth: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([plain(chunk).argmax(1) for chunk in inputs.split(batch_size)]) == truth

    with eval_mode(engine.model), engine.frozen() as frozen:
        clean = correct(images, labels)
        counts = torch.stack([clean.sum(), clean.new_zeros((), dtype=torch.long)])
        for rows in clean.nonzero()[:, 0].split(batch_size):  # a misclassified image needs no attack
            if len(rows):
                # cuDNN would tune itself anew for each size of the last batch, so on a GPU it is filled up.
                filled = rows[torch.arange(batch_size, device=device) % len(rows)] if images.is_cuda else rows
                x_adv = PGD(threat, steps=20)(frozen, images[filled], labels[filled])
                counts[1] += correct(x_adv, labels[filled])[: len(rows)].sum()
    clean_count, robust_count = ranks.total(counts).tolist()
    return {"val_clean": clean_count / len(x), "val_pgd20": robust_count / len(x)}
