"""A stand-in for ART's model during one step, through which we see and speed up its training passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.watching.passes import ModelPass, note_pass, passes_behind


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow one of an instance's methods for the length of the block."""
    previous = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        if previous is not None:
            setattr(owner, name, previous)


class Tap(nn.Module):
    """Shares the model's submodules and their names, so ART cannot tell the difference, and no hook reaches a teacher.

    Not being an `nn.Sequential`, it also stops ART from reading accuracy off a Sequential's first layer and crashing.

    Args:
        model: ART's model.
        train_pass: runs the training passes in its place.
        trains_in_eval: the trainer may make its training pass in eval mode.
    """

    def __init__(self, model: nn.Module, train_pass: Callable[[Tensor], Any], *, trains_in_eval: bool) -> None:
        super().__init__()
        shared = {name: vars(model)[name] for name in ("_modules", "_parameters", "_buffers")}
        # Set directly, since `nn.Module` would register the model as a submodule of itself.
        vars(self).update(shared, _tapped=model, _train_pass=train_pass)
        self.trains_in_eval = trains_in_eval
        self.passes: list[Any] = []  # the outputs of the training passes that no loss has claimed yet

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_tapped"], name)

    def forward(self, x: Tensor) -> Any:
        """The model's output. An attack's input takes a gradient, and a training pass's does not."""
        in_training_mode = self._tapped.training or self.trains_in_eval
        if not (in_training_mode and torch.is_grad_enabled() and not x.requires_grad):
            self.passes.clear()
            return self._tapped(x)
        self.passes.append(note_pass(x, self._train_pass(x)))
        return self.passes[-1]

    def claim_adversarial_pass(self) -> ModelPass | None:
        """That of the training passes since the last claim, if there were any. ART's trainers all make it last."""
        passes = passes_behind(self.passes)
        self.passes.clear()
        return passes[-1] if passes else None

    def train(self, mode: bool = True) -> "Tap":
        """Set the model's mode through its own method."""
        self.training = mode
        self._tapped.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own."""
        return self._tapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own."""
        return self._tapped.load_state_dict(*args, **kwargs)

    @contextmanager
    def installed_in(self, classifier: Any) -> Iterator["Tap"]:
        """Take the model's place in ART's classifier for the length of the block."""
        classifier._model._model = self
        try:
            yield self
        finally:
            classifier._model._model = self._tapped
