"""The network that a run starts from: a fresh one, a pretrained one, or another run's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ams_adapters.datasets.classes import numbered
from ams_adapters.networks import ModelSpec
from ams_adapters.user_code import absolute_name
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.data.pool import Pool
from ams_addon.isolation import forked_randomness
from ams_addon.runtime import ranks
from ams_addon.runtime.memory import check_fits
from ams_bench.recipes.schema import Config

_BYTES_PER_PARAMETER = 12  # its value, gradient and momentum
_BYTES_PER_ACTIVATION = 2


def fresh_network(
    config: Config, train: Pool, classes: Sequence[str], device: torch.device
) -> tuple[nn.Module, ModelSpec]:
    """The configuration's model, made for these images."""
    if config.model is None:
        raise UserError("This recipe fine-tunes a pre-trained encoder. Name its run: --set init=RUN")
    shape = train.image_shape
    mean, std = channel_statistics(train) if config.normalise and not config.pretrained else (None, None)
    spec = ModelSpec.for_inputs(config.model, len(classes), shape, mean, std)
    if spec.origin == "timm" and shape[1] != shape[2]:
        raise UserError(
            f"timm's models are set up for square images, and these are {shape[2]}×{shape[1]}. Set image_size."
        )
    if spec.origin == "ours":  # not every other model runs without data
        batch = max(2, min(config.batch_size, len(train)) // ranks.world_size())
        _check_training_fits(spec, (batch, *shape), device)
    if config.pretrained:
        spec = spec.with_pretrained_normalisation()
    return spec.build(config.pretrained), spec


def inherited_network(
    config: Config, init: Weights, train: Pool, classes: Sequence[str]
) -> tuple[nn.Module, ModelSpec]:
    """The network of `init`. It gets a fresh last layer, unless its own is trained for these very classes."""
    source = init.spec
    channels, *sides = train.image_shape
    size = max(sides, default=1)
    if config.model not in (None, absolute_name(source.name)):
        raise UserError(f"init holds a {source.name}, and this recipe trains a {config.model}. Use --set model=null.")
    if source.channels != channels:
        raise UserError(f"init takes inputs of {source.channels} channel(s), and these have {channels}. Convert them.")
    if source.image_size != size:
        raise UserError(
            f"init was trained on images of {source.image_size} pixels, and these have {size}. "
            f"Use --set image_size={source.image_size}."
        )
    spec = replace(source, classes=max(len(classes), 2))
    network = spec.build()
    state = dict(init.state)
    nameless = numbered(source.classes)
    same_names = init.classes in (None, nameless, list(classes)) or list(classes) == nameless
    if not (init.trained_head and same_names and spec == source) or config.objective.traits.trains_new_head:
        fresh = network.state_dict()
        state |= {name: fresh[name] for name in _names_in_the_head(spec)}
    replace(init, state=state, spec=spec).load_into(network)
    return network, spec


def channel_statistics(pool: Pool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation over evenly spaced samples; for images, to three decimals."""
    count = min(len(pool), 2000 if pool.resident else 256)
    images, _ = pool.subset(np.linspace(0, len(pool) - 1, count).astype(int)).read()
    std, mean = torch.std_mean(as_floats(images), dim=[axis for axis in range(images.ndim) if axis != 1])
    if images.ndim != 4:  # features come in any unit
        return tuple(mean.tolist()), tuple(value or 1.0 for value in std.tolist())
    return tuple(round(value, 3) for value in mean.tolist()), tuple(
        max(round(value, 3), 0.01) for value in std.tolist()
    )


def _names_in_the_head(spec: ModelSpec) -> list[str]:
    """Of the tensors whose shape depends on the number of classes."""
    own, wider = (replace(spec, classes=spec.classes + more).skeleton().state_dict() for more in (0, 1))
    return [name for name, tensor in own.items() if tensor.shape != wider[name].shape]


def _check_training_fits(spec: ModelSpec, batch_shape: tuple[int, ...], device: torch.device) -> None:
    """By a lower bound, from one pass without data."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return saved.setdefault(id(tensor), tensor)

    with torch.device("meta"), forked_randomness():
        model = spec.build()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.empty(batch_shape))
    activations = sum(tensor.numel() for tensor in saved.values() if tensor.grad_fn and tensor._base is None)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    needed = _BYTES_PER_PARAMETER * parameters + _BYTES_PER_ACTIVATION * activations
    check_fits("Training this model at this batch size", needed, device, "Use a smaller batch_size or model.")
