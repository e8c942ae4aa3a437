"""Each method's loss, written out in float64."""

import torch
from torch.nn import functional as F

from ams_addon.methods import (
    MART,
    PGDAT,
    TRADES,
    LabelSmoothing,
    S2OPart,
)
from support import kl, shifted


def true_class(p, y):
    return p[torch.arange(len(y)), y]


def ce(p, y):
    return -true_class(p, y).log().mean()


def boosted(q, y):
    rivals = torch.stack([max(row[k] for k in range(10) if k != label) for row, label in zip(q, y, strict=True)])
    return ce(q, y) - (1.0001 - rivals).log().mean()


def mart_kl(p, q, y):
    return 5 * ((1.0000001 - true_class(p, y)) * kl(p, q)).mean()


def s2o(z, z_adv, y):
    def side(logits):
        gram, rows = (logits.T @ logits).detach().abs(), []
        for c in range(10):
            room = [gram[c].max() - gram[c, k] if k != c else 0 for k in range(10)]
            rows.append([0.2 if k == c else 0.8 * room[k] / sum(room) for k in range(10)])
        targets = torch.tensor(rows, dtype=torch.float64)[y]
        return (torch.xlogy(targets, targets) - targets * logits.log_softmax(1)).sum(1).mean()

    return (side(z) + side(z_adv)) / 2


def smoothed_over_others(q, y):
    return -((0.8 * F.one_hot(y, 10) + 0.2 / 9 * (1 - F.one_hot(y, 10))) * q.log()).sum(1).mean()


FORMULAS = {
    "pgd": (PGDAT, [], lambda z, w, p, q, y: ce(q, y)),
    "trades": (TRADES, [], lambda z, w, p, q, y: ce(p, y) + 6 * kl(p, q).mean()),
    "mart": (MART, [], lambda z, w, p, q, y: boosted(q, y) + mart_kl(p, q, y)),
    "pgd-s2o": (PGDAT, [S2OPart(0.1)], lambda z, w, p, q, y: 0.9 * ce(q, y) + 0.1 * s2o(z, w, y)),
    "trades-s2o": (
        TRADES,
        [S2OPart()],
        lambda z, w, p, q, y: 0.7 * ce(p, y) + 0.3 * s2o(z, w, y) + 6 * kl(p, q).mean(),
    ),
    "mart-s2o": (MART, [S2OPart()], lambda z, w, p, q, y: 0.7 * boosted(q, y) + 0.3 * s2o(z, w, y) + mart_kl(p, q, y)),
    "pgd-ls": (PGDAT, [LabelSmoothing()], lambda z, w, p, q, y: smoothed_over_others(q, y)),
    "trades-s2o-ls": (
        TRADES,
        [S2OPart(), LabelSmoothing(0.1, "all")],
        lambda z, w, p, q, y: (
            0.7 * F.cross_entropy(z, y, label_smoothing=0.1) + 0.3 * s2o(z, w, y) + 6 * kl(p, q).mean()
        ),
    ),
}


def formula_loss(name, model, batch):
    z, w = model(batch.x.double()), model(shifted(batch.x, batch.y).double())
    return FORMULAS[name][2](z, w, z.softmax(1), w.softmax(1), batch.y)
