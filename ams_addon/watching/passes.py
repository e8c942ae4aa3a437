"""Notes each pass of a model in the autograd graph itself, so that a note lives exactly as long as its graph."""

import copy
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ams_addon.contract.inputs import Inputs

_NOTE = "ams-addon pass"
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class ModelPass:
    """One call of the model: what it really got, and what it returned. `number` grows with each pass."""

    inputs: Inputs
    output: Any = None
    number: int = field(default_factory=lambda: next(_numbers))


def note_inputs(inputs: Inputs, output: Any) -> None:
    """Note in the graph what `output` came from."""
    note = ModelPass(inputs)
    for tensor in _tensors_with_a_graph(output):
        _write(note, tensor)


def note_pass(inputs: Inputs, output: Any) -> Any:
    """Note the output too. The caller must go on with the equal copy that this returns.

    A note on the output's own node would refer to itself, and never be freed.
    """
    note = ModelPass(inputs, output)

    def noted_copy(tensor: Tensor) -> Tensor:
        return tensor if tensor.grad_fn is None else _write(note, tensor.clone())

    if _is_opaque(output):
        copied = copy.copy(output)
        object.__setattr__(copied, "logits", noted_copy(output.logits))
        return copied
    return tree_map_only(Tensor, noted_copy, output)


def passes_behind(value: Any) -> list[ModelPass]:
    """The noted passes that a loss, or an output, was computed from, in the order in which they ran.

    An attack's passes are not among them, since its result is detached or lies behind a later pass.
    """
    found = set()
    pending: list[Any] = [tensor.grad_fn for tensor in _tensors_with_a_graph(value)]
    visited = set(pending)
    while pending:
        node = pending.pop()
        if _NOTE in node.metadata:
            found.add(node.metadata[_NOTE])
            continue
        earlier = {each for each, _ in node.next_functions if each is not None} - visited
        visited |= earlier
        pending += earlier
    return sorted(found, key=lambda each: each.number)


def _write(note: ModelPass, tensor: Tensor) -> Tensor:
    node: Any = tensor.grad_fn
    node.metadata[_NOTE] = note
    return tensor


def _is_opaque(output: Any) -> bool:
    """Whether it is an object with `logits` that torch cannot take apart."""
    leaves = tree_leaves(output)
    return len(leaves) == 1 and leaves[0] is output and isinstance(getattr(output, "logits", None), Tensor)


def _tensors_with_a_graph(value: Any) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    leaves = [value.logits] if _is_opaque(value) else tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
