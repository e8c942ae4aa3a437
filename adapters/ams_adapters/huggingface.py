"""Builds one of Hugging Face's image classifiers. Code in a model's repository is never run.

This file imports only transformers and torch, because `ams export` copies it as it is.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn


def build_huggingface(
    name: str, classes: int, image_size: int, *, pretrained: bool = False
) -> tuple[nn.Module, int | None, int]:
    """The network of a hub name or a folder; the size that it insists on, if any; and its number of channels."""
    config = transformers.AutoConfig.from_pretrained(name, num_labels=classes, trust_remote_code=False)
    kind: Any = transformers.AutoModelForImageClassification
    if pretrained:
        net = kind.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, dtype=torch.float32, trust_remote_code=False
        )
    else:
        net = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    channels = getattr(config, "num_channels", 3)
    try:
        with torch.no_grad():
            net.eval()(torch.zeros(1, channels, image_size, image_size))
    except (ValueError, RuntimeError):
        return net.train(), config.image_size, channels
    return net.train(), None, channels


def pretrained_normalisation(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation that its pretrained weights expect."""
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if not processor.do_normalize:
        return (0.0,), (1.0,)
    return tuple(processor.image_mean), tuple(processor.image_std)


def in_current_names(name: str, classes: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` under the names of this release of transformers, or as it is if it is not that network's.

    `save_pretrained` and earlier releases use other names, which only transformers can translate.
    """
    net, *_ = build_huggingface(name, classes, image_size=32)
    kind: Any = type(net)
    options = {"config": net.config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    loaded, faults = kind.from_pretrained(None, state_dict=dict(state), **options)
    return state if any(faults.values()) else loaded.state_dict()
