"""Adaptive multi-teacher self-distillation (AMS) for adversarial training."""

from ams_addon.bank import StageTeacherBank
from ams_addon.loss import rlc_kd_loss
from ams_addon.plugin import AMS

__version__ = "0.1.0"
__all__ = ["AMS", "StageTeacherBank", "rlc_kd_loss"]
