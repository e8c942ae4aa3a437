"""The ways in which a naive bank goes wrong, mostly in silence."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from ams_addon import AMS, StageTeacherBank
from support import Net, ams_oracle, digits, nudge, same_state

X, Y = digits(12)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def assert_frozen_teacher(model, student=None, **options):
    """Train a little, snapshot, move on: the teacher must still say what the model said then."""
    bank, student = StageTeacherBank(model, interval=1, **options), student or model
    student(X).sum().backward()
    bank.end_epoch()
    student.eval()
    expected = student(X).detach().clone()
    student.train()
    nudge(student)
    student(X)
    torch.testing.assert_close(bank(X)[0], expected)
    return bank


def patched(wrap):
    model = Net()
    model.forward = wrap(model, model.forward)
    return model


def with_hook_on_the_student():
    model = Net()
    model.register_forward_hook(lambda module, inputs, output: output + model.linear.bias)
    return model


def with_frozen_shared_backbone():
    model = Net().requires_grad_(False)
    model.features = lambda x, features=model.features: features(x)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: patched(lambda model, forward: lambda x: forward(x)),
        lambda: patched(lambda model, forward: torch.compile(forward, backend="eager")),
        lambda: patched(lambda model, forward: torch.autocast("cpu")(forward)),
        lambda: patched(lambda model, forward: torch.no_grad()(forward)),
        lambda: patched(
            lambda model, _, w=None: (lambda w: lambda x: x.flatten(1) @ w[:, :64].T)(model.linear.weight.detach())
        ),
        with_hook_on_the_student,
        with_frozen_shared_backbone,
    ],
)
def test_a_teacher_that_is_really_the_student_is_caught_on_the_first_batch(build):
    model = build()
    ams, logits = AMS(model, interval=20), model(X)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="live student"):
        ams.loss(X, logits, Y)
    assert same_state(model.state_dict(), before)


def test_a_factory_serves_models_that_cannot_be_copied():
    locked = Net()
    locked.lock = threading.Lock()
    with pytest.raises(ValueError, match="factory="):
        StageTeacherBank(locked)
    with pytest.raises(ValueError, match="live student"):
        StageTeacherBank(locked, factory=lambda: locked)
    assert_frozen_teacher(locked, factory=Net)
    assert_frozen_teacher(patched(lambda model, forward: lambda x: forward(x)), factory=Net)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_derived_weights(change):
    model = Net()
    change(model.linear)
    assert_frozen_teacher(model)


def test_teachers_stay_out_of_the_parametrize_cache():
    model = Net()
    parametrizations.weight_norm(model.linear)
    bank = assert_frozen_teacher(model)
    expected = bank(X)
    with parametrize.cached():
        model(X)
        assert torch.equal(bank(X), expected)


class Remembers(Net):
    def forward(self, x):
        self.activations = {"last": [self.features(x)]}
        return self.linear(self.activations["last"][0])


class SharesItsOutput(Net):
    output = torch.zeros(12, 10)

    def forward(self, x):
        return super().forward(x) if torch.is_grad_enabled() else self.output.copy_(super().forward(x))


class KeepsDropout(Net):
    def train(self, mode=True):
        super().train(mode)
        self.dropout.train()


class ViewsItsFeatures(Net):
    def features(self, x):
        return nn.functional.avg_pool2d(self.conv(x.expand(-1, 1, -1, -1)), 2).view(len(x), -1)


def test_stored_activations():
    assert_frozen_teacher(Remembers())


def test_an_output_buffer_shared_between_copies():
    model = SharesItsOutput()
    bank = assert_frozen_teacher(model)
    bank.end_epoch()
    assert not torch.allclose(*bank(X))


def test_a_train_override_cannot_keep_a_teacher_random():
    bank = StageTeacherBank(KeepsDropout(dropout=0.5), interval=1)
    bank.end_epoch()
    assert torch.equal(bank(X), bank(X))


def test_half_precision_teachers_of_a_model_that_calls_view():
    model = ViewsItsFeatures()
    bank = StageTeacherBank(model, interval=1, dtype=torch.bfloat16)
    bank.end_epoch()
    torch.testing.assert_close(bank(X)[0], model(X), atol=0.03, rtol=0)


def test_wrappers_are_looked_through():
    model = Net()
    assert_frozen_teacher(torch.compile(nn.DataParallel(model), backend="eager"), student=model)
    model.compile(backend="eager")
    assert_frozen_teacher(model)
    assert_frozen_teacher(torch.jit.script(Net()))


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
        (lambda: torch.jit.trace(Net(dropout=0.5), X, check_trace=False), "random even in eval mode"),
        (lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(10)), "lazy"),
    ],
)
def test_models_that_cannot_teach_are_refused_by_the_first_batch(build, message):
    model, x = build(), X.clone()
    random_state = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        StageTeacherBank(model)(x)
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), random_state)


def test_observing_hooks_are_left_out_and_changing_hooks_kept():
    model, captured = Net(), {}
    model.conv.register_forward_hook(lambda module, inputs, output: captured.update(features=output))
    model.linear.register_forward_hook(lambda module, inputs, output: 2 * output)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] - 0.5)
    with pytest.warns(UserWarning, match="1 forward hook"):
        bank = assert_frozen_teacher(model)
    bank.end_epoch()
    model(X)
    bank(X)
    assert captured["features"].requires_grad


def test_a_bank_kept_on_the_model_neither_nests_nor_follows_its_mode():
    model = Net()
    model.ams = AMS(model, interval=1)
    for _ in range(4):
        model.ams.end_epoch()
    model.train()
    teachers = model.ams.bank.teachers.values()
    assert all(teacher.ams.bank is None and not teacher.norm.training for teacher in teachers)
    assert model.state_dict().keys() == Net().state_dict().keys()


def test_batchnorm_without_running_statistics_sees_the_whole_batch():
    model = Net()
    model.norm = nn.BatchNorm2d(6, track_running_stats=False)
    assert_frozen_teacher(model)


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


def test_teachers_follow_a_later_change_of_type_but_not_of_head():
    model = Net()
    bank = assert_frozen_teacher(model)
    expected = bank(X)
    model.double()
    torch.testing.assert_close(bank(X.double()), expected.double(), atol=1e-5, rtol=0)
    model.linear = nn.Linear(96, 3).double()
    bank.end_epoch()
    with pytest.raises(ValueError, match="head was replaced"):
        bank(X.double())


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
        with pytest.raises((TypeError, ValueError), match=message):
            AMS(model, interval=1).loss(X, model(X), Y)
    ams = AMS(model, weight=1, interval=1, **options)
    for _ in range(2):
        ams.end_epoch()
        teachers.append(Net.forward(copy.deepcopy(model).eval(), X))
        nudge(model)
    expected = ams_oracle(Net.forward(copy.deepcopy(model), X), torch.stack(teachers), Y)[0]
    assert ams.loss(X, model(X), Y).item() == pytest.approx(expected, rel=1e-4)
