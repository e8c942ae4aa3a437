"""The hooks through which an `AMS` sees its model's passes, and notices a script that resumed without its teachers."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import inputs_of_call
from ams_addon.isolation import uncompiled
from ams_addon.modules import unwrap
from ams_addon.watching.hooks import PrivateHook
from ams_addon.watching.passes import note_inputs, note_pass

RESUMED_WITHOUT_TEACHERS = (
    "{}, but AMS starts at epoch 0 with no teachers. If this run is resuming, they are lost: put "
    "ams.save_with(optimizer) before the script saves or loads its optimiser, or use ams.load_state_dict. "
    "If it only starts from trained weights, all is well."
)


class _Hooks:
    """Hooks that last until `stop`, or as long as this object. A copy of it has none."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    @property
    def active(self) -> bool:
        return bool(self._handles)

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __del__(self) -> None:
        self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class PassWatcher(_Hooks):
    """Notes each pass of `model` that has a graph. With `outputs`, `ModelPass.output` is filled in too."""

    def __init__(self, model: nn.Module | None = None, *, outputs: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        if isinstance(model, torch.jit.ScriptModule):
            if outputs:
                raise UserError("TorchScript takes no hooks, so it cannot be watched. Wrap it in an nn.Sequential.")
        elif model is not None:
            self._handles.append(model.register_forward_hook(PrivateHook(self._note), with_kwargs=True))

    def _note(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self.outputs:
            return uncompiled(note_pass)(inputs_of_call(args, kwargs), output)
        if not torch.compiler.is_compiling():  # a mere check must not break the caller's graph
            note_inputs(inputs_of_call(args, kwargs), output)
        return None


class ResumeWatcher(_Hooks):
    """Warns, at a run's first step, if the model's weights were loaded or its optimiser has stepped before."""

    def __init__(self, model: nn.Module | None = None) -> None:
        super().__init__()
        self._parameters = set() if model is None else set(map(id, model.parameters()))
        self._weights_were_loaded = False
        self._has_answered = False
        self._steps = 0
        if model is not None and not isinstance(unwrap(model), torch.jit.ScriptModule):
            self._handles.append(unwrap(model).register_load_state_dict_post_hook(PrivateHook(self._note_load)))

    def before_step(self) -> None:
        """The loop is about to make an update."""
        self._steps += 1
        if self._steps == 1 and self.active:
            self.stop()
            if self._weights_were_loaded:
                warnings.warn(RESUMED_WITHOUT_TEACHERS.format("The model's weights were loaded"), stacklevel=2)
            else:  # the optimiser shows itself only when it steps
                self._handles.append(register_optimizer_step_pre_hook(PrivateHook(self._inspect)))
        elif self._has_answered:
            self.stop()

    def _note_load(self, *_: Any) -> None:
        self._weights_were_loaded = True

    def _inspect(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        own = [each for group in optimizer.param_groups for each in group["params"] if id(each) in self._parameters]
        if self._has_answered or not own:
            return
        self._has_answered = True
        states = (optimizer.state.get(parameter, {}) for parameter in own)
        if any(state and float(state.get("step", 1)) > 0 for state in states):
            warnings.warn(RESUMED_WITHOUT_TEACHERS.format("The optimiser has stepped before"), stacklevel=2)
