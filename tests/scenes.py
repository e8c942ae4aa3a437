"""A step on one batch, for checking a rival against its formula."""

import copy

from torch.nn import functional as F

from ams_addon.methods import TRADES
from support import Net, assert_gradients, gradients_of, kl, make_step, shifted


class Scene:
    """A step on one batch. `before` lists the model as it was before each update."""

    def __init__(self, kind, part, attack=shifted, **options):
        self.kind, self.model, self.before = kind, Net(), []
        self.step, self.batch = make_step(self.model, kind(attack), [part], **options)
        self.x, self.y = self.batch.x, self.batch.y
        self.x_adv = shifted(self.x, self.y)
        self.stored = self.x_adv.half().float()

    def update(self):
        self.before.append(copy.deepcopy(self.model))
        return self.step(self.batch)

    def next_epoch(self):
        self.step.end_epoch()
        self.step.begin_epoch(self.step.context.epoch + 1)

    def divergence(self, model):
        return 6 * kl(model(self.x).softmax(1), model(self.x_adv).softmax(1)).mean() if self.kind is TRADES else 0

    def supervised(self, model):
        return model(self.x if self.kind is TRADES else self.x_adv)

    def base(self, model):
        return F.cross_entropy(self.supervised(model), self.y) + self.divergence(model)

    def check(self, formula):
        self.update()
        assert_gradients(self.model, gradients_of(formula(self.before[-1]), self.before[-1]))
