"""Turns a configuration and a data set into a `Trainer`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ams_adapters.networks import ModelSpec
from ams_adapters.weights import load_strictly, read_weights
from ams_addon.isolation import eval_mode, forked_randomness
from ams_addon.methods.advcl import AdvCL, ContrastiveModel, SimCLR
from ams_addon.training import Acceleration, Batches, MixedBatches, Objective, Pool, Schedule, Trainer, ranks
from ams_addon.training.augment import AUGMENTATIONS
from ams_addon.training.batches import BatchSource
from ams_bench.config import OBJECTIVES, Config
from ams_bench.data import Dataset
from ams_bench.data.dataset import channel_statistics, held_out_rows, read, stratified_rows
from ams_bench.data.generated import load_generated
from ams_bench.memory import check_training_fits
from ams_bench.runs import Run


@dataclass
class Split:
    """The training images that a run uses, and those that it must never train or cluster on."""

    train: Pool
    held_out: np.ndarray

    @classmethod
    def of(cls, config: Config, dataset: Dataset) -> "Split":
        if dataset.train.labels is None and not config.pretrains:
            raise ValueError("These images have no labels, so they suit only pre-training (images-advcl).")
        held_out = held_out_rows(dataset.train)
        if config.init is not None and config.init.is_dir():
            record = Run.open(config.init).record
            held_out = np.array(record["held_out"]) if record["fingerprint"] == dataset.fingerprint else held_out
        train = dataset.train.subset(np.setdiff1d(np.arange(len(dataset.train)), held_out))
        wanted = round(min(config.train_images or len(train), len(train)) * config.label_fraction)
        if wanted < len(train):
            train = train.subset(stratified_rows(train, max(wanted, 1), key=1))
        return cls(replace(train, labels=None) if config.pretrains else train, held_out)


def build_network(config: Config, dataset: Dataset, train: Pool, device: torch.device) -> tuple[nn.Module, ModelSpec]:
    channels, height, width = dataset.image_shape
    classes = max(len(dataset.classes), 2)
    if config.init is not None:
        return _inherit(config, config.init, classes, channels, max(height, width))
    if config.model is None:
        raise ValueError("This recipe fine-tunes a pre-trained encoder. Name its run: --set init=RUN")
    mean, std = channel_statistics(train) if config.normalise and not config.pretrained else (None, None)
    spec = ModelSpec(config.model, classes, max(height, width), channels, mean, std)
    if spec.timm_name is not None and height != width:
        raise ValueError(f"timm's models are set up for square images, and these are {width}×{height}. Set image_size.")
    if spec.timm_name is None:  # not every timm model runs without data
        batch = max(2, min(config.batch_size, len(train)) // ranks.world_size())
        check_training_fits(spec.build, (batch, *dataset.image_shape), device)
    return spec.build(config.pretrained), spec


def _inherit(config: Config, init: Path, classes: int, channels: int, size: int) -> tuple[nn.Module, ModelSpec]:
    state, source, trained_head = read_weights(Run.open(init).weights("best") if init.is_dir() else init)
    if source is None or config.model not in (None, source.name):
        found = "weights that name no network" if source is None else f"a {source.name}"
        raise ValueError(f"init holds {found}, and this recipe trains a {config.model}. Use --set model=null.")
    if (source.channels, source.image_size) != (channels, size):
        raise ValueError(
            f"init was trained on {source.channels}×{source.image_size}² images, and these are {channels}×{size}². "
            f"Use --set image_size={source.image_size}."
        )
    spec = replace(source, classes=classes)
    network: Any = spec.build()
    if not trained_head or config.method == "linear" or classes != source.classes:
        head = next(name for name, module in network.named_modules() if module is network.classifier())
        state |= network.classifier().state_dict(prefix=f"{head}.")
    load_strictly(network, state, f"init does not fit {spec.name}")
    return network, spec


def build_batches(config: Config, dataset: Dataset, train: Pool) -> BatchSource:
    augment, mix = AUGMENTATIONS[config.augment], config.generated
    if mix is None:
        return Batches(train, config.batch_size, augment=augment, seed=config.seed)
    return MixedBatches(
        train,
        load_generated(mix.path, mix.labels, dataset),
        config.batch_size,
        fraction=mix.fraction,
        full_pass=mix.full_pass,
        augment=augment,
        augment_generated=mix.augment,
        seed=config.seed,
    )


def build_objective(config: Config, pseudo_labels: Tensor | None) -> Objective:
    options = config.options(config.method) or {}
    if config.method == "simclr":
        return SimCLR(**options)
    if pseudo_labels is not None:
        return AdvCL(config.build_attack(), pseudo_labels, **options)
    kind: Any = OBJECTIVES[config.method]
    return kind(config.build_attack(), attack_mode=config.attack.mode, **options)


def build_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    settings = config.optimizer
    norms = (module for module in model.modules() if "Norm" in type(module).__name__)
    spared = set() if settings.decay_norms else {id(p) for module in norms for p in module.parameters(recurse=False)}
    groups = [
        {"params": [p for p in model.parameters() if id(p) not in spared], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if id(p) in spared], "weight_decay": 0.0},
    ]
    fused = config.accelerate and next(model.parameters()).is_cuda
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, settings.lr, fused=fused)
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=nesterov, fused=fused)


def build_trainer(
    config: Config,
    dataset: Dataset,
    split: Split,
    device: torch.device,
    folder: Path | None = None,
    pseudo_labels: Tensor | None = None,
) -> tuple[Trainer, ModelSpec]:
    batches = build_batches(config, dataset, split.train)
    with forked_randomness(config.seed):
        model, spec = build_network(config, dataset, split.train, device)
        if config.pretrains:
            network: Any = model
            with torch.no_grad(), eval_mode(network):
                width = network.features(torch.zeros(1, *dataset.image_shape)).shape[1]
            counts = [] if pseudo_labels is None else (pseudo_labels.amax(0).clamp(min=1) + 1).tolist()
            model = ContrastiveModel(network, width, counts)
    model.to(device)
    validation = None
    if not config.pretrains:
        validation = dataset.test_set() if config.select == "test" else read(dataset.train.subset(split.held_out))
    acceleration = Acceleration()
    if config.accelerate:
        acceleration = Acceleration.for_hardware(device, config.epochs * len(batches))
    trainer = Trainer(
        model,
        build_objective(config, pseudo_labels),
        config.parts(),
        optimizer=build_optimizer(config, model),
        batches=batches,
        epochs=config.epochs,
        schedule=Schedule(**dict(config.schedule)),
        validation=validation,
        validate_every=config.validate_every,
        acceleration=acceleration if config.compile is None else replace(acceleration, compile=config.compile),
        seed=config.seed,
        folder=folder,
    )
    return trainer, spec
