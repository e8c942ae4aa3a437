"""A stand-in for ART's model during one step, through which we see and speed up its training passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow one of an instance's methods."""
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
    """

    _tapped: nn.Module

    def __init__(self, model: nn.Module, train_pass: Callable[[Tensor], Any] | None, trains_in_eval: bool) -> None:
        super().__init__()
        shared = {name: vars(model)[name] for name in ("_modules", "_parameters", "_buffers")}
        vars(self).update(shared, _tapped=model, _train_pass=train_pass or model)
        self.trains_in_eval = trains_in_eval
        self.latest: tuple[Tensor, Any] | None = None  # the input and output of the last pass, if it was for training

    def forward(self, x: Tensor) -> Any:
        if torch.is_grad_enabled() and not x.requires_grad and (self._tapped.training or self.trains_in_eval):
            self.latest = (x, vars(self)["_train_pass"](x))
            return self.latest[1]
        self.latest = None
        return self._tapped(x)

    def train(self, mode: bool = True) -> "Tap":
        self.training = mode
        self._tapped.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._tapped.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._tapped.load_state_dict(*args, **kwargs)

    @contextmanager
    def installed_in(self, classifier: Any) -> Iterator["Tap"]:
        classifier._model._model = self
        try:
            yield self
        finally:
            classifier._model._model = self._tapped
