"""Turns a configuration and its data into a `Trainer`."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_adapters.networks import ModelSpec
from ams_adapters.weights.ours import Weights
from ams_addon.data.augment import AUGMENTATIONS
from ams_addon.data.batch import BatchSource
from ams_addon.isolation import eval_mode, forked_randomness
from ams_addon.methods.advcl import ContrastiveModel
from ams_addon.methods.objectives.linear import last_layer
from ams_addon.storage.provenance import Provenance
from ams_addon.training import Acceleration, Batches, MixedBatches, Muon, Objective, Pool, Schedule, Trainer
from ams_bench.recipes.networks import fresh_network, inherited_network
from ams_bench.recipes.schema import Config


@dataclass
class TrainingInputs:
    """All that a run takes in besides its settings.

    Args:
        train: the real images to train on.
        classes: each label's name.
        validation: the images by which the best checkpoint is chosen.
        generated: generated images.
        init: the weights to start from.
        pseudo_labels: [images of `train`, heads].
    """

    train: Pool
    classes: list[str]
    validation: Pool | None = None
    generated: Pool | None = None
    init: Weights | None = None
    pseudo_labels: Tensor | None = None


def build_trainer(
    config: Config,
    inputs: TrainingInputs,
    device: torch.device,
    *,
    folder: Path | None = None,
    provenance: Provenance | None = None,
) -> tuple[Trainer, ModelSpec]:
    """The trainer, resumed from `folder` if that has a checkpoint, and the description of its network."""
    batches = build_batches(config, inputs)
    with forked_randomness(config.seed):
        if inputs.init is None:
            model, spec = fresh_network(config, inputs.train, inputs.classes, device)
        else:
            model, spec = inherited_network(config, inputs.init, inputs.train, inputs.classes)
        if config.pretrains:
            model = _with_pretraining_heads(model, inputs)
    model.to(device)

    acceleration = Acceleration()
    if config.accelerate:
        acceleration = Acceleration.for_hardware(device, config.epochs * len(batches))
    if config.compile is not None:
        acceleration = replace(acceleration, compile=config.compile)
    if config.graph is not None:
        acceleration = replace(acceleration, graph=config.graph)
    trainer = Trainer(
        model,
        _objective(config, inputs.pseudo_labels),
        [kind(**(config.options(key) or {})) for key, kind in config.parts.items()],
        optimizer=_optimizer(config, model),
        batches=batches,
        epochs=config.epochs,
        schedule=Schedule(**dict(config.schedule)),
        validation=None if inputs.validation is None else inputs.validation.read(),
        validate_every=config.validate_every,
        recover=config.recover,
        acceleration=acceleration,
        seed=config.seed,
        folder=folder,
        provenance=provenance,
    )
    return trainer, spec


def build_batches(config: Config, inputs: TrainingInputs) -> BatchSource:
    """The run's shuffled and augmented batches, with any generated images mixed in."""
    augment = AUGMENTATIONS[config.augment]
    mix = config.generated
    if mix is None or inputs.generated is None:
        return Batches(inputs.train, config.batch_size, augment=augment, seed=config.seed)
    return MixedBatches(
        inputs.train,
        inputs.generated,
        config.batch_size,
        fraction=mix.fraction,
        full_pass=mix.full_pass,
        augment=augment,
        augment_generated=mix.augment,
        seed=config.seed,
    )


def _with_pretraining_heads(network: Any, inputs: TrainingInputs) -> nn.Module:
    last_layer(network)  # refuses a network that offers no features
    with torch.no_grad(), eval_mode(network):
        width = network.features(torch.zeros(1, *inputs.train.image_shape)).shape[1]
    labels = inputs.pseudo_labels
    cluster_counts = [] if labels is None else (labels.amax(0).clamp(min=1) + 1).tolist()
    return ContrastiveModel(network, width, cluster_counts)


def _objective(config: Config, pseudo_labels: Tensor | None) -> Objective:
    on_offer = {
        "attack": config.build_attack(),
        "attack_mode": config.attack.mode,
        "threat": config.threat,
        "pseudo_labels": pseudo_labels,
    }
    asked_for = inspect.signature(config.objective).parameters
    supplied = {name: value for name, value in on_offer.items() if name in asked_for}
    return config.objective(**supplied, **(config.options(config.method) or {}))


def _optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    settings = config.optimizer
    norms = [] if settings.decay_norms else [each for each in model.modules() if "Norm" in type(each).__name__]
    spared = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    decayed = [parameter for parameter in model.parameters() if id(parameter) not in spared]
    undecayed = [parameter for parameter in model.parameters() if id(parameter) in spared]
    groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    fused = config.accelerate and next(model.parameters()).is_cuda
    if settings.name == "muon":
        return Muon(groups, settings.lr, settings.momentum, settings.other_rate)
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, settings.lr, fused=fused)
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=nesterov, fused=fused)
