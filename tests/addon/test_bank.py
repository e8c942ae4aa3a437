import copy
import gc
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from ams_addon import AMS, StageTeacherBank, UserError
from ams_addon.plugin import LONG_EPOCH_STEPS
from support import Net, ams_oracle, digits, nudge

X, Y = digits(12)


def filled(model, epochs, **options):
    """A bank after `epochs` of changing weights, and what an independent copy said at the end of each."""
    bank, outputs = StageTeacherBank(model, **options), []
    for _ in range(epochs):
        nudge(model)
        model(X)
        bank.end_epoch()
        outputs.append(copy.deepcopy(model).eval()(X).detach())
    return bank, torch.stack(outputs)


def test_snapshots_come_every_interval_and_stay_frozen():
    model = Net(dropout=0.5)
    assert StageTeacherBank(model)(X).shape == (0, 12, 10)
    bank, outputs = filled(model, 7, interval=3)
    nudge(model)
    random_state = torch.get_rng_state()
    logits = bank(X.clone().requires_grad_())
    assert torch.equal(logits, outputs[[2, 5]]) and not logits.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert all(p.grad is None and not p.requires_grad for t in bank.teachers.values() for p in t.parameters())


def test_state_loads_safely_into_a_fresh_bank_and_keeps_its_place_in_the_stage():
    bank, outputs = filled(Net(), 8, interval=3)
    file = io.BytesIO()
    torch.save(bank.state_dict(), file)
    fresh = StageTeacherBank(Net())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(fresh(X), outputs[[2, 5]])
    fresh.end_epoch()
    assert len(fresh) == 3


def test_a_state_that_does_not_fit_is_refused_and_the_bank_kept():
    bank, outputs = filled(Net(), 1, interval=1)
    with pytest.raises(UserError, match="Upgrade"):
        bank.load_state_dict(bank.state_dict() | {"version": 2})
    with pytest.raises(RuntimeError, match="size mismatch"):
        bank.load_state_dict(filled(Net(classes=3), 2, interval=1)[0].state_dict())
    assert torch.equal(bank(X), outputs)


@pytest.mark.parametrize(
    ("options", "kept", "tolerance"),
    [
        ({"max_teachers": 2}, [2, 3], 0),
        ({"offload": True}, [0, 1, 2, 3], 0),
        ({"dtype": torch.bfloat16}, [0, 1, 2, 3], 0.05),
        ({"dtype": torch.float16}, [0, 1, 2, 3], 0.01),
    ],
)
def test_memory_can_be_bounded(options, kept, tolerance):
    bank, outputs = filled(Net(), 4, interval=1, **options)
    torch.testing.assert_close(bank(X), outputs[kept], atol=tolerance, rtol=0)
    assert bank.teachers[4].conv.weight.dtype == options.get("dtype", torch.float32)


def test_activation_memory_does_not_grow_with_teachers():
    def peak(teachers):
        bank, x = filled(Net(), teachers, interval=1)[0], X.repeat(100, 1, 1, 1)
        bank(x)
        with torch.profiler.profile(profile_memory=True) as profile:
            bank(x)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max().item()

    assert peak(8) < 1.2 * peak(1)


def test_a_bank_that_cannot_fit_is_refused_at_set_up():
    with pytest.raises(UserError, match="max_teachers"):
        AMS(nn.Linear(1000, 1000), interval=1, epochs=10**7)


def test_ams_is_the_weighted_loss_of_its_bank():
    model = Net()
    ams, teachers = AMS(model, weight=0.3, interval=1), []
    assert ams.loss(X, model(X), Y).item() == 0
    for _ in range(2):
        ams.end_epoch()
        teachers.append(copy.deepcopy(model).eval()(X))
        nudge(model)
    logits = model(X)
    assert ams.loss(X, logits, Y).item() == pytest.approx(
        0.3 * ams_oracle(logits, torch.stack(teachers), Y)[0], rel=1e-5
    )
    assert ams.loss(X[:0], logits[:0], Y[:0]).item() == 0


def test_the_defaults_teach():
    assert [AMS(Net(), epochs=epochs).bank.interval for epochs in (3, 20, 200)] == [1, 2, 20]
    with pytest.raises(UserError, match=r"interval= .* or epochs="):
        AMS(Net())
    with pytest.warns(UserWarning, match="No teacher will join"):
        AMS(Net(), epochs=1)


@pytest.mark.parametrize(
    "options", [{"interval": 0}, {"interval": 1.5}, {"weight": -1}, {"max_teachers": 0}, {"temperature": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        AMS(Net(), **{"interval": 1} | options)


@pytest.mark.parametrize("steps", [5, LONG_EPOCH_STEPS])
def test_a_forgotten_end_epoch_is_noticed(steps):
    ams, logits = AMS(Net(), interval=1), torch.randn(12, 10)
    with pytest.warns(UserWarning, match="end_epoch"):
        for _ in range(steps):
            ams.loss(X, logits, Y)
        del ams
        gc.collect()


def test_importing_the_package_loads_no_optional_library():
    code = "import sys, torch, numpy; before = set(sys.modules); from ams_addon import *"
    code += "; print(*(set(sys.modules) - before))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - set(sys.stdlib_module_names) <= {"ams_addon", "torch", "numpy"}
