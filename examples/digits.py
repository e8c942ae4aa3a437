"""The data and the network that the examples share: small enough to train in seconds, offline."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_digits = load_digits()
x = torch.tensor(_digits.images[:512, None] / 16, dtype=torch.float32)
y = torch.tensor(_digits.target[:512])
loader = DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True)


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 10))
