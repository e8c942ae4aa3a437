"""Checks that a frozen copy really is one: a fixed function of its input that owes nothing to the student."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import same_output
from ams_addon.isolation import forked_randomness, preserved_values
from ams_addon.modules import tensors_of
from ams_addon.teachers.copying import FACTORY_CURE


def verify_independent(run: Callable[[Any], Tensor], student: nn.Module, inputs: Any) -> Tensor:
    """Check `run`, which calls the copy, and return its output on `inputs`.

    For one call the student's tensors hold NaN, so a copy that still reads them, by whatever route, shows it.
    """

    def fresh_inputs() -> Any:
        return tree_map_only(Tensor, Tensor.clone, inputs)

    scratch = fresh_inputs()
    with forked_randomness():
        with preserved_values(tensors_of(student)) as tensors:
            for tensor in filter(Tensor.is_floating_point, tensors):
                tensor.fill_(torch.nan)
            without_student = run(scratch)
        with preserved_values(tensors_of(student)):
            first = run(fresh_inputs())
            second = run(fresh_inputs())

    for after, before in zip(tree_leaves(scratch), tree_leaves(inputs), strict=True):
        if isinstance(before, Tensor) and not same_output(after, before):
            raise UserError(
                "The model changes its input in place, so teachers would see it changed twice. Copy it first."
            )
    if without_student.isnan().any() and not first.isnan().any():
        raise UserError(
            f"The copy still reads the live student, through a closure, hook or patched forward. {FACTORY_CURE}"
        )
    if not same_output(first, second):
        raise UserError("The model is random even in eval mode (functional dropout, or traced in train mode?).")
    if not same_output(first, without_student):
        raise UserError(f"The copy's output depends on the live student. {FACTORY_CURE}")
    return first


def find_observer_hooks(teacher: nn.Module, run: Callable[[], Tensor]) -> set[int]:
    """Ids of the forward hooks that leave the output alone. On a teacher they would overwrite captured features."""
    observers = set()
    for module in teacher.modules():
        hooks = module._forward_hooks
        for key, hook in list(hooks.items()):
            with_hook = run()
            hooks[key] = lambda *_: None
            if same_output(run(), with_hook):
                observers.add(key)
            hooks[key] = hook
    if observers:
        warnings.warn(
            f"{len(observers)} forward hook(s) only observe the model. They fired on a copy for this one batch, "
            "and teachers will run without them.",
            stacklevel=2,
        )
    return observers
