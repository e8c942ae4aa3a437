"""Adversarial contrastive pre-training (Fan et al., 2021), and the plain SimCLR that it builds on."""

from ams_addon.methods.advcl.contrast import contrastive_loss, high_frequencies
from ams_addon.methods.advcl.model import ContrastiveModel
from ams_addon.methods.advcl.objectives import AdvCL, SimCLR
from ams_addon.methods.advcl.tribn import Branch, from_tribn, to_tribn, use_branch

__all__ = [
    "AdvCL",
    "Branch",
    "ContrastiveModel",
    "SimCLR",
    "contrastive_loss",
    "from_tribn",
    "high_frequencies",
    "to_tribn",
    "use_branch",
]
