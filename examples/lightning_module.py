"""A LightningModule with AMS."""

import lightning
import torch
from digits import loader, network

from ams_adapters.lightning import AMSCallback
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.isolation import eval_mode


class Robust(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.attack = network(), PGD(ThreatModel("Linf", 0.05), steps=3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        x, y = batch
        with eval_mode(self.net):
            x_adv = self.attack(self.net, x, y)
        logits = self(x_adv)
        return torch.nn.functional.cross_entropy(logits, y) + self.ams.loss(x_adv, logits, y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


module = Robust()
lightning.Trainer(max_epochs=3, callbacks=[AMSCallback()], logger=False, enable_checkpointing=False).fit(module, loader)
print(module.ams)
