"""Every library that AMS attaches to, behind one interface, for the contract suite."""

import logging

import lightning
import numpy as np
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.data_generators import NumpyDataGenerator
from art.defences import trainer as art
from art.estimators.classification import PyTorchClassifier
from torch import nn
from torch.nn import functional as F

from ams_adapters.art import with_ams
from ams_adapters.lightning import AMSCallback
from ams_adapters.timm import create_model
from ams_adapters.torchattacks import wrap_attack
from ams_addon import AMS
from ams_addon.attacks import PGD, ThreatModel
from support import Net, digits

X, Y = digits(24)
BATCH, EPS = 12, 0.05
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def classifier(model=None, **options):
    model = model or Net(dropout=0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    defaults = {"loss": nn.CrossEntropyLoss(), "clip_values": (0, 1), "preprocessing": (0.3, 0.4)}
    return PyTorchClassifier(model, input_shape=(1, 8, 8), nb_classes=10, optimizer=optimizer, **defaults | options)


def art_pgd(target, **options):
    defaults = {"eps": EPS, "eps_step": EPS / 2, "max_iter": 2, "num_random_init": 1, "verbose": False}
    return ProjectedGradientDescent(target, **defaults | options)


def oaat(target, folder):
    settings = dict(  # noqa: C408
        norm=np.inf, epsilon=EPS, i_epsilon=EPS / 4, mixup_epsilon=1.5 * EPS, alternate_iter_eps=0.7 * EPS, max_iter=2,
        lr=0.05, momentum=0.9, weight_decay=1e-4, lr_schedule="cosine", oaat_warmup=0, awp_warmup=0, awp_gamma=0.005,
        beta=2.0, beta_final=3.0, alpha=1.0, mixup_alpha=0.45, lpips_weight=1.0, i_lpips_weight=0.0,
        list_swa_epoch=[0], list_swa_tau=[0.9], load_swa_model_tau=0.9, swa_save_epoch=0, models_path=str(folder),
        layer_names_activation=["conv"],
    )  # fmt: skip
    return art.AdversarialTrainerOAATPyTorch(
        target, classifier(), classifier(), [classifier()], art_pgd(target), settings
    )


ART_TRAINERS = {
    "half": lambda target, _: art.AdversarialTrainer(target, art_pgd(target), ratio=0.5),
    "madry": lambda target, _: art.AdversarialTrainerMadryPGD(target, eps=EPS, eps_step=EPS / 2, max_iter=2),
    "trades": lambda target, _: art.AdversarialTrainerTRADESPyTorch(target, art_pgd(target), 6.0),
    "awp-pgd": lambda c, _: art.AdversarialTrainerAWPPyTorch(
        c, classifier(loss=c.loss), art_pgd(c), "PGD", 0.01, 6.0, 0
    ),
    "awp-trades": lambda c, _: art.AdversarialTrainerAWPPyTorch(c, classifier(), art_pgd(c), "TRADES", 0.01, 6.0, 0),
    "oaat": oaat,
    "fbf": lambda target, _: art.AdversarialTrainerFBFPyTorch(target, eps=EPS),
}


class ArtHost:
    """Like each host: `ams` is None for the stock library, and `fit(epochs)` trains `model`."""

    def __init__(self, kind, generator, folder, ams):
        self.generator, self.model = generator, Net(dropout=0.2)
        self.trainer = ART_TRAINERS[kind](classifier(self.model), folder)
        self.ams = None if ams is None else with_ams(self.trainer, **ams).ams

    def fit(self, epochs):
        x, y = X.numpy(), np.eye(10, dtype=np.float32)[Y]
        if self.generator:
            self.trainer.fit_generator(NumpyDataGenerator(x, y, BATCH), nb_epochs=epochs)
        else:
            self.trainer.fit(x, y, batch_size=BATCH, nb_epochs=epochs)


class LoopHost:
    def __init__(self, model, attack, ams):
        self.model, self.attack = model, attack
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        self.ams = None if ams is None else AMS(model, **ams)

    def fit(self, epochs):
        for _ in range(epochs):
            for x, y in zip(X.split(BATCH), Y.split(BATCH), strict=True):
                x_adv = self.attack(x, y)
                logits = self.model(x_adv)
                self.optimizer.zero_grad()
                (F.cross_entropy(logits, y) + (self.ams.loss(x_adv, logits, y) if self.ams else 0)).backward()
                self.optimizer.step()
            if self.ams:
                self.ams.end_epoch()


def our_pgd(model):
    return lambda x, y: PGD(ThreatModel(eps=EPS), 1)(model, x, y)


def torchattacks_host(name, ams):
    model = Net(dropout=0.2)
    attack = getattr(torchattacks, name)(model, eps=EPS, steps=2)
    return LoopHost(model, wrap_attack(attack), ams)


def timm_host(ams):
    model = create_model("test_resnet", image_size=8, in_chans=1, drop_path_rate=0.2)
    return LoopHost(model, our_pgd(model), ams)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(dropout=0.2)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        x_adv = our_pgd(self)(*batch)
        logits = self(x_adv)
        return F.cross_entropy(logits, batch[1]) + (
            self.ams.loss(x_adv, logits, batch[1]) if hasattr(self, "ams") else 0
        )

    def validation_step(self, batch, _):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def lightning_fit(module, epochs, callbacks, accelerator="cpu", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(each, lightning.pytorch.callbacks.ModelCheckpoint) for each in callbacks)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), BATCH)
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=saves, **quiet
    )
    trainer.fit(module, loader, loader, **options)


class LightningHost:
    def __init__(self, ams):
        self.model, self.callbacks = Module(), [] if ams is None else [AMSCallback(**ams)]

    @property
    def ams(self):
        return self.callbacks[0].ams

    def fit(self, epochs):
        lightning_fit(self.model, epochs, list(self.callbacks))


def build_host(name, folder, ams):
    torch.manual_seed(0)
    np.random.seed(0)
    library, _, kind = name.partition(":")
    if library.startswith("art"):
        return ArtHost(kind, library == "art-generator", folder, ams)
    if library == "torchattacks":
        return torchattacks_host(kind, ams)
    return {"timm": timm_host, "lightning": LightningHost}[library](ams)


HOSTS = [
    *(f"art:{kind}" for kind in ART_TRAINERS),
    *(f"art-generator:{kind}" for kind in ART_TRAINERS if kind != "madry"),
    *(f"torchattacks:{name}" for name in ("PGD", "PGDL2", "TPGD")),
    "timm",
    "lightning",
]
