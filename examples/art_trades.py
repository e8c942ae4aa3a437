"""ART's TRADES trainer with AMS."""

import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import AdversarialTrainerTRADESPyTorch
from art.estimators.classification import PyTorchClassifier
from digits import network, x, y

from ams_adapters.art import with_ams

model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
classifier = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), (1, 8, 8), 10, optimizer, clip_values=(0, 1))
attack = ProjectedGradientDescent(classifier, eps=0.05, eps_step=0.02, max_iter=3, verbose=False)
trainer = AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)

trainer = with_ams(trainer, fast=True)
trainer.fit(x.numpy(), y.numpy(), batch_size=64, nb_epochs=3)
print(trainer.ams)
