"""Three BatchNorm branches in place of each one, so that differently perturbed views keep separate statistics."""

import copy
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ams_addon.contract.errors import UserError


class Branch(IntEnum):
    """Which statistics a view uses: those of unperturbed images, or those of either attack."""

    NORMAL = 0
    CONTRASTIVE = 1
    CLUSTER = 2


class TriBatchNorm(nn.Module):
    """A copy of `norm` for each branch, of which `use_branch` picks one."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(copy.deepcopy(norm) for _ in Branch)
        self.active = 0

    def forward(self, x: Tensor) -> Tensor:
        """Normalise with the active branch."""
        return self.branches[self.active](x)


def _replace(model: nn.Module, kind: type, change: Callable[[Any], nn.Module]) -> nn.Module:
    for name, child in model.named_children():
        setattr(model, name, change(child) if isinstance(child, kind) else _replace(child, kind, change))
    return model


def to_tribn(model: nn.Module) -> nn.Module:
    """Convert every BatchNorm of `model`, in place. Each branch starts as a copy of it."""
    if not any(isinstance(module, _BatchNorm) for module in model.modules()):
        raise UserError("AdvCL needs a network with BatchNorm, and this one has none.")
    return _replace(model, _BatchNorm, TriBatchNorm)


def from_tribn(model: nn.Module, branch: Branch = Branch.CONTRASTIVE) -> nn.Module:
    """A copy of `model` with plain BatchNorm, taken from `branch`."""
    return _replace(copy.deepcopy(model), TriBatchNorm, lambda norm: norm.branches[branch])


def use_branch(model: nn.Module, branch: int) -> None:
    """Make every TriBatchNorm of `model` use `branch` from now on."""
    for module in model.modules():
        if isinstance(module, TriBatchNorm):
            module.active = int(branch)
