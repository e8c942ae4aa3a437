"""Adaptive multi-teacher self-distillation (AMS) for adversarial training."""

import importlib
from typing import TYPE_CHECKING, Any

from ams_addon.contract.errors import UserError

if TYPE_CHECKING:
    from ams_addon.bank import StageTeacherBank
    from ams_addon.loss import rlc_kd_loss
    from ams_addon.plugin import AMS

__version__ = "0.2.0"
__all__ = ["AMS", "StageTeacherBank", "UserError", "rlc_kd_loss"]

# These load on first use, so that `ams --help` and a typing slip need not wait for torch.
_MODULE_OF = {"AMS": "plugin", "StageTeacherBank": "bank", "rlc_kd_loss": "loss"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF]
