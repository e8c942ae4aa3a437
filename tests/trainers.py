"""A small trainer on digits."""

import torch

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT
from ams_addon.training import Batches, Pool, Schedule, Trainer
from support import Net, digits

X, Y = digits(400)


THREAT = ThreatModel("Linf", 0.05)


def trainer_for(parts=(), model=None, lr=0.1, threat=THREAT, **options):
    torch.manual_seed(0)
    model = model or Net(dropout=0.1)
    defaults = {"batches": Batches(Pool(X[:300], Y[:300]), 50), "epochs": 4, "validation": (X[300:], Y[300:])}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    return Trainer(model, PGDAT(PGD(threat, 2)), parts, optimizer=optimizer, schedule=Schedule(), **defaults | options)
