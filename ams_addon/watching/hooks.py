"""Hooks that belong to one model. Its copies and pickles, such as an average or a teacher, get idle ones."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


def idle_hook(*_: Any) -> None:
    """What a copy of a `PrivateHook` is."""


class PrivateHook:
    """Calls the bound `method` with a hook's arguments, for as long as its owner lives."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, *arguments: Any) -> Any:
        """The method's result."""
        method = self._method()
        return None if method is None else method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _idle, ()


def _idle() -> Callable[..., None]:
    return idle_hook


def drop_idle_hooks(copy: nn.Module) -> None:
    """Take them out of a copy of ours."""
    for module in copy.modules():
        for hooks in (module._forward_hooks, module._load_state_dict_post_hooks):
            for key in [key for key, hook in hooks.items() if hook is idle_hook]:
                del hooks[key]
