"""Models that return something other than plain logits."""

import copy

import pytest
import torch

from ams_addon import AMS, UserError
from support import Net, ams_oracle, digits, nudge

X, Y = digits(12)


class Packs(Net):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x), self.training)


@pytest.mark.parametrize(
    ("pack", "options", "message"),
    [
        (lambda z, _: {"logits": z, "other": 0}, {}, None),
        (lambda z, _: {"scores": z}, {"select": "scores"}, "select="),
        (lambda z, _: (z.mean(), z), {"select": 1}, "select="),
        (lambda z, training: (z, z.flip(0)) if training else z, {"select": 0}, "select="),
        (lambda z, _: z.softmax(1), {"probabilities": True}, "probabilities=True"),
        (lambda z, _: z.log_softmax(1), {}, None),
    ],
)
def test_kinds_of_output_give_the_right_value_or_say_what_to_declare(pack, options, message):
    model, teachers = Packs(pack), []
    if message:
        with pytest.raises(UserError, match=message):
            AMS(model, interval=1).loss(X, model(X), Y)
    ams = AMS(model, weight=1, interval=1, **options)
    for _ in range(2):
        ams.end_epoch()
        teachers.append(Net.forward(copy.deepcopy(model).eval(), X))
        nudge(model)
    expected = ams_oracle(Net.forward(copy.deepcopy(model), X), torch.stack(teachers), Y)[0]
    assert ams.loss(X, model(X), Y).item() == pytest.approx(expected, rel=1e-4)


class TwoInputs(Net):
    def forward(self, x, shift):
        return super().forward(x + shift)


@pytest.mark.parametrize("inputs", [(X, X / 2), {"shift": X / 2, "x": X}], ids=["tuple", "dict"])
def test_several_inputs(inputs):
    model = TwoInputs()
    ams = AMS(model, weight=1, interval=1)
    ams.end_epoch()
    teacher = copy.deepcopy(model).eval()(X, X / 2)
    nudge(model)
    logits = model(X, X / 2)
    assert ams.loss(inputs, logits, Y).item() == pytest.approx(ams_oracle(logits, teacher[None], Y)[0], rel=1e-4)
