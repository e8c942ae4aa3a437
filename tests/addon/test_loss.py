import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ams_addon import UserError, rlc_kd_loss
from support import ams_oracle


def problem(teachers=3, batch=6, classes=5, scale=3.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = scale * torch.randn(teachers + 1, batch, classes, generator=generator)
    return logits[0].clone().requires_grad_(), logits[1:], torch.randint(classes, (batch,), generator=generator)


problems = st.builds(
    problem, st.integers(2, 5), st.integers(1, 8), st.integers(2, 12), st.floats(0.01, 10), st.integers(0, 10**6)
)


@given(problems, st.booleans())
def test_value_and_gradient_match_the_oracle(case, reweight):
    student, teachers, labels = case
    value, gradient = ams_oracle(student, teachers, labels, reweight)
    loss = rlc_kd_loss(student, teachers, labels, reweight=reweight)
    assert loss.item() == pytest.approx(value, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(torch.autograd.grad(loss, student)[0].double(), gradient, atol=1e-5, rtol=1e-4)


@given(problems)
def test_teacher_order_duplication_and_logit_shifts_do_not_matter(case):
    student, teachers, labels = case
    expected = rlc_kd_loss(student, teachers, labels, reduction="none")
    assert (expected > -1e-6).all()
    for changed in (teachers.flip(0), teachers.repeat(2, 1, 1), teachers + 3):
        torch.testing.assert_close(
            rlc_kd_loss(student, changed, labels, reduction="none"), expected, atol=1e-4, rtol=1e-4
        )


def test_a_gap_of_5000_keeps_the_weights_and_the_loss():
    # The teachers' confidences are e^-5000 and e^-5001, which no float holds; their ratio is still e.
    teachers = torch.tensor([[[-5000.0, 0, -100]], [[-5001.0, -100, 0]]])
    student = torch.tensor([[0.0, 1, 2]], requires_grad=True)
    first, log_p = math.e / (1 + math.e), student.detach().double().log_softmax(1)[0].numpy()
    loss = rlc_kd_loss(student, teachers, torch.tensor([0]))
    loss.backward()
    assert loss.item() == pytest.approx(-first * log_p[1] - (1 - first) * log_p[2], rel=1e-5)
    torch.testing.assert_close(student.grad[0], student.detach().softmax(1)[0] - torch.tensor([0, first, 1 - first]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [0.02, 20.0])
def test_half_precision_logits_even_under_autocast(dtype, spread):
    student, teachers, labels = problem(batch=64)
    student, teachers = student.to(dtype), (student.detach() + spread * teachers / 3).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        losses = rlc_kd_loss(student, teachers, labels, reduction="none")
    assert losses.dtype == torch.float32 and (losses > -1e-6).all()
    assert losses.mean().item() == pytest.approx(
        ams_oracle(student, teachers, labels)[0], rel=1e-2 if spread < 1 else 1e-5
    )


@pytest.mark.parametrize(("teachers", "batch"), [(0, 4), (2, 0)])
def test_nothing_to_distil_gives_a_zero_that_back_propagates(teachers, batch):
    student, teacher_logits, labels = problem(teachers, batch)
    loss = rlc_kd_loss(student.index_fill(1, torch.tensor([4]), -math.inf), teacher_logits, labels)
    loss.backward()
    assert loss.item() == 0 and not student.grad.any()


def test_no_gradient_reaches_the_teachers():
    student, teachers, labels = problem()
    rlc_kd_loss(student, teachers.requires_grad_(), labels).backward()
    assert teachers.grad is None


@pytest.mark.parametrize(
    "spell",
    [
        lambda y: y[:, None],
        lambda y: y.float(),
        lambda y: y.byte(),
        torch.eye(5).__getitem__,
        lambda y: torch.eye(5).long()[y],
    ],
)
def test_every_spelling_of_labels_agrees_even_when_batch_equals_classes(spell):
    student, teachers, labels = problem(batch=5)
    assert rlc_kd_loss(student, teachers, spell(labels)).item() == pytest.approx(
        ams_oracle(student, teachers, labels)[0]
    )


def test_soft_labels_weight_by_expected_probability():
    student, teachers, _ = problem()
    soft, q, p = torch.rand(6, 5).softmax(1), teachers.double().softmax(2), student.double().softmax(1)
    weights = (q * soft).sum(2)
    expected = (weights / weights.sum(0) * (q * (q / p).log()).sum(2)).sum(0).mean()
    assert rlc_kd_loss(student, teachers, soft).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("ignored", [-100, -1, 255])
def test_ignored_samples_count_for_nothing(ignored):
    student, teachers, labels = problem(classes=100)
    expected = ams_oracle(student[2:], teachers[:, 2:], labels[2:])[0]
    labels[:2] = ignored
    loss = rlc_kd_loss(student, teachers, labels, ignore_index=ignored)
    loss.backward()
    assert loss.item() == pytest.approx(expected) and not student.grad[:2].any()


@pytest.mark.parametrize("squeeze", [False, True])
def test_a_single_logit_is_a_two_class_problem(squeeze):
    student, teachers, labels = problem(classes=2)
    one, ones = student[:, 1:] - student[:, :1], teachers[..., 1:] - teachers[..., :1]
    loss = rlc_kd_loss(one[:, 0], ones[..., 0], labels) if squeeze else rlc_kd_loss(one, ones, labels[:, None].float())
    assert loss.item() == pytest.approx(ams_oracle(student, teachers, labels)[0], rel=1e-5)


def test_a_class_masked_everywhere_drops_out():
    student, teachers, labels = problem()
    masked = [torch.nn.functional.pad(logits, (0, 1), value=-math.inf) for logits in (student, teachers)]
    value, gradient = ams_oracle(student, teachers, labels)
    loss = rlc_kd_loss(*masked, labels)
    assert loss.item() == pytest.approx(value)
    torch.testing.assert_close(torch.autograd.grad(loss, student)[0], gradient.float())


def test_temperature_and_reductions():
    student, teachers, labels = problem()
    softened = 4 * ams_oracle(student / 2, teachers / 2, labels, reweight=False)[0]
    assert rlc_kd_loss(student, teachers, labels, temperature=2, reweight=False).item() == pytest.approx(softened)
    assert rlc_kd_loss(student, teachers, labels, reduction="sum").item() == pytest.approx(
        6 * ams_oracle(student, teachers, labels)[0]
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s, t, y: (s.softmax(1), t.softmax(2), y), "probabilities"),
        (lambda s, t, y: (s, t, y - 1), "-1 is not a class"),
        (lambda s, t, y: (s, t, y + 0.5), "not a class"),
        (lambda s, t, y: (s, t, torch.ones(6, 5)), "sum to 1"),
        (lambda s, t, y: (s, t, y[:3]), "do not fit"),
        (lambda s, t, y: (s, t[0], y), "teacher logits"),
        (lambda s, t, y: (s[:, :4], t, y), "head was replaced"),
        (lambda s, t, y: (s.index_fill(1, y[:1], -math.inf), t, y), "infinite"),
        (lambda s, t, y: (s, t.index_fill(2, y[:1], -math.inf), y), "No teacher can be weighted"),
    ],
)
def test_bad_input_is_named(spoil, message):
    student, teachers, _ = problem()
    with pytest.raises(UserError, match=message):
        rlc_kd_loss(*spoil(student, teachers, torch.arange(6) % 5))
