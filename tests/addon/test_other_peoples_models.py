"""The ways in which a naive bank goes wrong, mostly in silence."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from ams_addon import AMS, StageTeacherBank, UserError
from support import Net, digits, needs_torchscript, nudge, same_state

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
    with pytest.raises(UserError, match="live student"):
        ams.loss(X, logits, Y)
    assert same_state(model.state_dict(), before)


def test_a_factory_serves_models_that_cannot_be_copied():
    locked = Net()
    locked.lock = threading.Lock()
    with pytest.raises(UserError, match="factory="):
        StageTeacherBank(locked)
    with pytest.raises(UserError, match="live student"):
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


@needs_torchscript
def test_torchscript_teaches():
    assert_frozen_teacher(torch.jit.script(Net()))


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


def test_batchnorm_without_running_statistics_sees_the_whole_batch():
    model = Net()
    model.norm = nn.BatchNorm2d(6, track_running_stats=False)
    assert_frozen_teacher(model)


def test_teachers_follow_a_later_change_of_type_but_not_of_head():
    model = Net()
    bank = assert_frozen_teacher(model)
    expected = bank(X)
    model.double()
    torch.testing.assert_close(bank(X.double()), expected.double(), atol=1e-5, rtol=0)
    model.linear = nn.Linear(96, 3).double()
    bank.end_epoch()
    with pytest.raises(UserError, match="head was replaced"):
        bank(X.double())
