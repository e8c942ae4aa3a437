"""A timm model in our own trainer, with TRADES, AWP and AMS, then evaluated."""

import torch
from digits import loader, x, y

from ams_adapters.robustbench import evaluate
from ams_adapters.timm import create_model
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import TRADES, AMSPart, AWPPart
from ams_addon.training import Trainer

model = create_model("resnet10t", num_classes=10, image_size=8, in_chans=1)
objective = TRADES(PGD(ThreatModel("Linf", 0.05), steps=2, start="gaussian"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
Trainer(model, objective, [AWPPart(gamma=0.005), AMSPart()], optimizer=optimizer, batches=loader, epochs=2).fit()
print(evaluate(model, (x[:100], y[:100]), eps=0.05, attacks=["pgd5"]).accuracy)
