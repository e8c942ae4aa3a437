"""What makes evaluation quicker computes what the plain way does."""

import pytest
import timm
import torch
from pyautoattack.fab_projections import projection_l2, projection_linf
from torch import nn

from ams_adapters.networks import ModelSpec
from ams_addon.attacks.hyperplane import move_to_hyperplane
from ams_addon.evaluation.folding import folded_copy
from support import same_state


@pytest.mark.parametrize(("norm", "theirs"), [("Linf", projection_linf), ("L2", projection_l2)])
@pytest.mark.parametrize("features", [5, 3072])
def test_the_move_to_a_hyperplane_is_fabs_own(norm, theirs, features):
    points = (1.2 * torch.rand(200, features, dtype=torch.double) - 0.1).clamp(0, 1)
    normals = torch.randn_like(points) * (torch.rand_like(points) > 0.1)
    normals[:, 0] = 1
    gaps = torch.randn(200) * torch.logspace(-4, 0, 200) * features  # the last are out of reach
    offsets = (points * normals).sum(1) + gaps
    ours = move_to_hyperplane(points.float(), normals.float(), offsets.float(), norm=norm)
    torch.set_default_dtype(torch.double)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "float", torch.Tensor.double)
            expected = theirs(points, normals, offsets)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(ours.double(), expected, atol=1e-3, rtol=1e-3)


class Awkward(nn.Module):
    """Only the last pair may be folded."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))

    def forward(self, x):
        also_added = self.convolutions[0](x)
        x = self.norms[0](also_added) + also_added
        x = self.norms[1](self.convolutions[1](x)) + self.convolutions[1](x.flip(2))
        x = self.norms[2](self.convolutions[2](x).relu_())
        return self.norms[3](self.convolutions[3](x)).mean((2, 3))


@pytest.mark.parametrize(
    ("build", "norms_left"),
    [
        (ModelSpec("resnet18").build, 0),
        (ModelSpec("wrn-10-1").build, 4),  # those whose input a shortcut shares, or that follow a sum
        (lambda: timm.create_model("resnet10t"), 0),
        (Awkward, 3),
    ],
)
def test_folding_keeps_outputs_and_gradients(build, norms_left):
    model, x = build(), torch.rand(4, 3, 32, 32, requires_grad=True)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    before = {name: tensor.clone() for name, tensor in model.eval().state_dict().items()}
    folded = folded_copy(model, x)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in folded.modules()) == norms_left
    other = torch.rand_like(x).requires_grad_()
    torch.testing.assert_close(folded(other), model(other), rtol=1e-4, atol=1e-4)
    ours, theirs = (torch.autograd.grad(each(other)[:, 0].sum(), other)[0] for each in (folded, model))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert same_state(model.state_dict(), before)
