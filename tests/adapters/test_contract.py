"""What holds for AMS in every library that it attaches to."""

import copy
import io

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hosts import HOSTS, build_host
from support import ams_oracle, nudge, same_state

pytestmark = [pytest.mark.parametrize("name", HOSTS), pytest.mark.filterwarnings("ignore")]


def test_weight_zero_is_bit_identical_to_the_stock_library(name, tmp_path):
    outcomes = []
    for ams in (None, {"weight": 0, "interval": 1}):
        host = build_host(name, tmp_path, ams)
        host.fit(4)
        outcomes.append((host.model.state_dict(), torch.get_rng_state()))
    assert same_state(outcomes[0][0], outcomes[1][0]) and torch.equal(outcomes[0][1], outcomes[1][1])


def test_stages_continue_across_fits_and_snapshots_are_the_unperturbed_weights(name, tmp_path):
    host = build_host(name, tmp_path, {"interval": 3})
    host.fit(4)
    host.fit(2)
    assert list(host.ams.bank.teachers) == [3, 6]
    assert same_state(host.ams.bank.teachers[6].state_dict(), host.model.state_dict())

    file = io.BytesIO()
    torch.save(host.ams.state_dict(), file)
    resumed = build_host(name, tmp_path, {"interval": 3})
    resumed.fit(2)
    resumed.ams.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.fit(3)
    assert list(resumed.ams.bank.teachers) == [3, 6, 9]


def test_teachers_take_turns(name, tmp_path):
    host = build_host(name, tmp_path, {"interval": 1, "teachers_per_step": 1})
    host.fit(3)
    calls = []
    for epoch, teacher in host.ams.bank.teachers.items():
        teacher.register_forward_pre_hook(lambda *_, epoch=epoch: calls.append(epoch))
    host.fit(3)
    assert len(host.ams.teacher_logits) == 1 and len(set(calls)) > 1


def first_update(name, folder, weight, monkeypatch):
    """With two teachers: the first gradient, and the last training pass before it."""
    host, seen = build_host(name, folder, {"weight": 0, "interval": 1}), {}
    host.fit(2)
    teachers = [copy.deepcopy(teacher).double() for teacher in host.ams.bank.teachers.values()]
    nudge(host.model)
    host.ams.weight = weight

    def note_pass(module, inputs):
        if module is host.model and torch.is_grad_enabled() and not inputs[0].requires_grad and "gradient" not in seen:
            seen.update(x=inputs[0], state=copy.deepcopy(module.state_dict()), training=module.training)
            seen["random"] = torch.get_rng_state()

    def note_labels(logits, labels, *args, cross_entropy=torch.nn.functional.cross_entropy, **kwargs):
        if "gradient" not in seen:
            seen["y"] = labels.argmax(1) if labels.ndim > 1 else labels
        return cross_entropy(logits, labels, *args, **kwargs)

    def note_gradient(optimizer, *_):
        if optimizer.param_groups[0]["params"][0] is next(host.model.parameters()):
            seen.setdefault("gradient", [parameter.grad.clone() for parameter in host.model.parameters()])

    with (
        monkeypatch.context() as patch,
        torch.nn.modules.module.register_module_forward_pre_hook(note_pass),
        register_optimizer_step_post_hook(note_gradient),
    ):
        patch.setattr(torch.nn.functional, "cross_entropy", note_labels)
        patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)  # FBF's clipping would rescale the sum
        host.fit(2)
    return host.model, teachers, seen


def test_the_added_gradient_is_the_formulas(name, tmp_path, monkeypatch):
    _, _, without = first_update(name, tmp_path, 0, monkeypatch)
    model, teachers, seen = first_update(name, tmp_path, 0.5, monkeypatch)
    model.load_state_dict(seen["state"])  # AWP's perturbation included
    torch.set_rng_state(seen["random"])  # and the same dropout
    logits = model.train(seen["training"])(seen["x"])
    slope = ams_oracle(logits, torch.stack([teacher(seen["x"].double()) for teacher in teachers]), seen["y"])[1]
    expected = torch.cat(
        [g.flatten() for g in torch.autograd.grad(logits, list(model.parameters()), 0.5 * slope.float())]
    )
    added = torch.cat([(a - b).flatten() for a, b in zip(seen["gradient"], without["gradient"], strict=True)])
    assert (added - expected).norm() < 1e-4 * expected.norm()
