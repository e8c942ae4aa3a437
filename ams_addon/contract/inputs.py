"""A model's inputs: one tensor, or a tuple or dict of them; and the items that a DataLoader yields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ams_addon.contract.errors import UserError, listed

Inputs = Tensor | Sequence[Any] | Mapping[str, Any]

_INPUT_KEYS = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "data", "features")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")
_INDEX_KEYS = ("index", "idx")


class Call(NamedTuple):
    """Inputs that are positional arguments and keywords at once."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def inputs_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """The inputs with which `call_model` repeats this call."""
    is_one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return args[0] if is_one_tensor else Call(args, kwargs)


def as_floats(images: Tensor) -> Tensor:
    """Float32 images. Bytes are scaled into [0, 1]."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def call_model(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call `model` with a tuple as its positional arguments, a dict as its keywords, and anything else as it is."""
    if isinstance(inputs, Call):
        return model(*inputs.args, **inputs.kwargs)
    if isinstance(inputs, tuple | list):
        return model(*inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def first_tensor(inputs: Inputs) -> Tensor:
    """The first tensor among the inputs, which tells the batch's size and device."""
    for leaf in tree_leaves(inputs):
        if isinstance(leaf, Tensor):
            return leaf
    raise UserError(f"The inputs must be a tensor, or a tuple or dict that holds one, not a {type(inputs).__name__}.")


def unpack_item(item: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(inputs, labels, indices) from what a DataLoader yields: a tensor, a tuple, or a dict with the usual keys."""
    if isinstance(item, Tensor):
        return item, None, None
    if isinstance(item, Mapping):
        fields = [_find(item, keys) for keys in (_INPUT_KEYS, _LABEL_KEYS, _INDEX_KEYS)]
        if fields[0] is None:
            raise UserError(
                f"The batches have the keys {listed(item)}. Name the inputs one of {', '.join(_INPUT_KEYS)}, "
                f"and the labels one of {', '.join(_LABEL_KEYS)}."
            )
    elif isinstance(item, Sequence) and item:
        fields = [*item, None, None][:3]
    else:
        raise UserError(f"A batch must be (x, y) or a dict, not a {type(item).__name__}.")
    x, y, index = fields
    if not hasattr(x, "shape") or not (y is None or hasattr(y, "shape")):
        raise UserError(f"A batch's inputs and labels must be tensors, not {type(x).__name__} and {type(y).__name__}.")
    labels = None if y is None else torch.as_tensor(y)
    return torch.as_tensor(x), labels, index if isinstance(index, Tensor) else None  # a third field may be file names


def _find(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    found = [key for key in keys if key in item]
    if len(found) > 1:
        raise UserError(f"The batches have both {found[0]!r} and {found[1]!r}. Keep the one that is meant.")
    return item[found[0]] if found else None
