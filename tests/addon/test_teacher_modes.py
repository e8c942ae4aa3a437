"""Teachers inside the caller's modes, and the models that cannot teach."""

import pytest
import torch
from torch import nn

from ams_addon import AMS, StageTeacherBank, UserError
from support import Net, digits, needs_torchscript, nudge

X, Y = digits(12)


pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo looks at it
def test_a_compiled_step_does_not_recompile_for_each_teacher():
    model, graphs = Net(), []
    ams = AMS(model, interval=1)
    step = torch.compile(lambda: ams.loss(X, model(X), Y), backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for _ in range(6):
        logits = model(X)
        assert step().item() == pytest.approx(ams.loss(X, logits, Y).item(), abs=1e-5)
        counts.append(len(graphs))
        ams.end_epoch()
    assert counts[-1] == counts[3]


class NormalisesInPlace(Net):
    def forward(self, x):
        return super().forward(x.sub_(0.5))


class AlwaysDropsOut(Net):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (NormalisesInPlace, "in place"),
        (AlwaysDropsOut, "random even in eval mode"),
        pytest.param(
            lambda: torch.jit.trace(Net(dropout=0.5), X, check_trace=False),
            "random even in eval mode",
            marks=needs_torchscript,
        ),
        (lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(10)), "lazy"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_models_that_cannot_teach_are_refused_by_the_first_batch(build, message):
    model, x = build(), X.clone()
    random_state = torch.get_rng_state()
    with pytest.raises(UserError, match=message):
        StageTeacherBank(model)(x)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), random_state)


def test_a_bank_kept_on_the_model_neither_nests_nor_follows_its_mode():
    model = Net()
    model.ams = AMS(model, interval=1)
    for _ in range(4):
        model.ams.end_epoch()
    model.train()
    teachers = model.ams.bank.teachers.values()
    assert all(teacher.ams.bank is None and not teacher.norm.training for teacher in teachers)
    assert model.state_dict().keys() == Net().state_dict().keys()


def test_a_non_finite_model_does_not_become_a_teacher():
    model = Net()
    bank = StageTeacherBank(model, interval=1)
    model.norm.running_var[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        bank.end_epoch()
    assert len(bank) == 0


def test_inference_mode():
    model = Net()
    ams = AMS(model, interval=1)
    with torch.inference_mode():
        ams.end_epoch()
        x_adv = X + 0.01
        ams.bank(x_adv)
    ams.load_state_dict(ams.state_dict())
    ams.loss(x_adv, model(x_adv.clone()), Y).backward()
    assert model.conv.weight.grad.any()


def test_teachers_inside_the_callers_autocast_leave_its_gradients_alone():
    model = Net()
    ams = AMS(model, interval=1)
    ams.end_epoch()
    nudge(model)
    with torch.autocast("cpu", torch.bfloat16):
        ams.bank(X)
        loss = ams.loss(X, model(X), Y)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters()) and model.conv.weight.grad.any()
