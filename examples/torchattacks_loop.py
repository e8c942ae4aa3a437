"""A hand-written loop with a torchattacks attack and AMS. Takes PGD (the default), PGDL2 or TPGD as its argument."""

import sys

import torch
import torchattacks
from digits import loader, network

from ams_adapters.torchattacks import wrap_attack
from ams_addon import AMS

model, epochs = network(), 3
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
attacks = {
    "PGD": torchattacks.PGD(model, eps=0.05, alpha=0.02, steps=3),
    "PGDL2": torchattacks.PGDL2(model, eps=0.3, alpha=0.1, steps=3),
    "TPGD": torchattacks.TPGD(model, eps=0.05, alpha=0.02, steps=3),
}
attack = wrap_attack(attacks[sys.argv[1] if len(sys.argv) > 1 else "PGD"])
ams = AMS(model, epochs=epochs)

for _ in range(epochs):
    for x, y in loader:
        x_adv = attack(x, y)
        logits = model(x_adv)
        loss = torch.nn.functional.cross_entropy(logits, y) + ams.loss(x_adv, logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    ams.end_epoch()
print(ams)
