"""Models whose robustness is known in closed form, and ways to hide their gradients."""

import torch
from torch import nn


def linear_problem(classes, norm, count=40, side=8):
    """A linear model, labels that it gets right, a radius, and exactly which images no attack can break."""
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(side**2, classes)), 0.25 + 0.5 * torch.rand(count, 1, side, side)
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    logits, weight = model(x).detach().double(), model[1].weight.detach().double()
    y = logits.argmax(1)
    dual = (weight[y, None] - weight).norm(p=1 if norm == "Linf" else 2, dim=2)
    distances = ((logits.amax(1, keepdim=True) - logits) / dual).nan_to_num(torch.inf).amin(1)
    eps = distances.sort().values[count * 3 // 4 - 1 : count * 3 // 4 + 1].mean().item()
    return model, x, y, eps, (distances > eps).numpy()


class Masks(nn.Module):
    def __init__(self, model, mask):
        super().__init__()
        self.model, self.mask = model, mask

    def forward(self, x):
        return self.mask(self.model, x)


MASKS = {
    "zero": lambda model, x: model((x * 1e4).round() / 1e4),
    "nan": lambda model, x: model(x) + 0 * (x - x.detach()).abs().sqrt().sum(),
    "reversed": lambda model, x: model(2 * x.detach() - x),
}
