"""`add_to` on loss functions shaped like those of public scripts, against the formula on the batch that they hide."""

import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel

from ams_addon import AMS, UserError
from support import Net, ams_oracle, digits, nudge, same_state

X, Y = digits(16)


def attack(model, x, y, size=0.03):
    """With passes that have a graph, as real attacks make, and in whatever mode the model is in."""
    x_adv = x + 0.001 * torch.randn_like(x)
    for _ in range(2):
        x_adv.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(x_adv), y) + model(x).mean(), x_adv)
        x_adv = x_adv.detach() + size * gradient.sign()
    return x_adv


def divergence(adversarial, clean):
    return F.kl_div(adversarial.log_softmax(1), clean.softmax(1), reduction="batchmean")


def normalise(x):
    return (x - 0.3) / 0.4


# Each returns its loss, and for the oracle what the model got in the adversarial pass and what it gave.
def clean_last(model, x, y):
    x_adv = attack(model, x, y)
    first, adversarial, last = model(x), model(x_adv), model(x)
    return F.cross_entropy(first, y) + 6 * divergence(adversarial, last), x_adv, adversarial


def attack_that_helps(model, x, y):
    """Early in TRADES, the adversarial batch often has the lower loss."""
    x_adv = attack(model, x, y, size=-0.03)
    adversarial = model(x_adv)
    return divergence(adversarial, model(x)) + F.cross_entropy(model(x), y), x_adv, adversarial


def twice_and_attacked_on_a_copy(model, x, y):
    x_adv = attack(copy.deepcopy(model), x, y).requires_grad_()
    adversarial = model(x_adv)
    return F.cross_entropy(adversarial, y) + divergence(model(x_adv), model(x)), x_adv, adversarial


def normalised_outside(model, x, y):
    x_adv = normalise(x + 0.001 * torch.randn_like(x))
    adversarial = model(x_adv)
    return F.cross_entropy(model(normalise(x)), y) + divergence(adversarial, model(normalise(x))), x_adv, adversarial


def in_one_pass(model, x, y):
    x_adv = attack(model, x, y)
    clean, adversarial = model(torch.cat([x, x_adv])).chunk(2)
    return F.cross_entropy(clean, y) + divergence(adversarial, clean), x_adv, adversarial


def with_a_pass_for_logging(model, x, y):
    x_adv = attack(model, x, y)
    adversarial = model(x_adv)
    model(x_adv.flip(0))
    return F.cross_entropy(adversarial, y), x_adv, adversarial


LOSSES = [
    clean_last,
    attack_that_helps,
    twice_and_attacked_on_a_copy,
    normalised_outside,
    in_one_pass,
    with_a_pass_for_logging,
]


def taught(model, watched=None, **options):
    ams, teachers = AMS(model if watched is None else watched, weight=0.7, interval=1, watch=True, **options), []
    for _ in range(2):
        ams.end_epoch()
        teachers.append(copy.deepcopy(model).eval())
        nudge(model)
    return ams, teachers


def expected_term(teachers, x_adv, logits):
    return ams_oracle(logits.float(), torch.stack([teacher(x_adv) for teacher in teachers]), Y)


@pytest.mark.parametrize("hidden_loss", LOSSES)
def test_the_term_and_its_gradient_are_the_formulas_with_no_further_pass(hidden_loss):
    model = Net(dropout=0.2)
    ams, teachers = taught(model)
    loss, x_adv, logits = hidden_loss(model, X, Y)
    passes = int(model.norm.num_batches_tracked)
    term = ams.add_to(loss, X, Y) - loss
    value, slope = expected_term(teachers, x_adv, logits)
    assert term.item() == pytest.approx(0.7 * value, rel=1e-3) and model.norm.num_batches_tracked == passes
    ours = torch.autograd.grad(term, model.conv.weight, retain_graph=True)
    torch.testing.assert_close(
        ours, torch.autograd.grad(logits, model.conv.weight, 0.7 * slope.float()), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("watch_the_wrapper", [True, False])
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_through_a_wrapper(wrap, watch_the_wrapper):
    model = Net()
    wrapped = wrap(model)
    ams, teachers = taught(model, wrapped if watch_the_wrapper else model)
    loss, x_adv, logits = clean_last(wrapped, X, Y)
    assert (ams.add_to(loss, X, Y) - loss).item() == pytest.approx(
        0.7 * expected_term(teachers, x_adv, logits)[0], rel=1e-3
    )


def test_under_autocast_with_a_scaler_and_accumulation():
    model = Net(batchnorm=False)
    ams, teachers = taught(model)
    scaler, expected = torch.amp.GradScaler("cpu"), 0
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss, x_adv, logits = clean_last(model, X, Y)
        reference = loss + 0.7 * (expected_term(teachers, x_adv, logits)[1].float() * logits).sum()
        expected += torch.autograd.grad(reference / 2, model.linear.weight, retain_graph=True)[0]
        scaler.scale(ams.add_to(loss, X, Y) / 2).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert (model.linear.weight.grad - expected).norm() < 0.02 * expected.norm()


class Keywords(Net):
    def forward(self, x, *, shift):
        return SimpleNamespace(logits=super().forward(x + shift))


def test_keywords_and_an_output_object():
    model = Keywords()
    ams, teachers = taught(model)
    shift = X.flip(0)
    logits = model(X.flip(2), shift=shift).logits
    loss = F.cross_entropy(logits, Y) + model(X, shift=shift).logits.mean()
    value, _ = ams_oracle(logits, torch.stack([each(X.flip(2), shift=shift).logits for each in teachers]), Y)
    assert (ams.add_to(loss, {"shift": shift, "x": X}, Y) - loss).item() == pytest.approx(0.7 * value, rel=1e-3)


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda model: model(X.flip(2)).mean() + model(X.flip(3)).mean(), "2 different batches"),
        (lambda model: model(normalise(X)).mean(), "only on the clean batch"),
        (lambda model: model(X.flip(2)).mean().detach(), "no pass of the watched model"),
        (lambda model: model(X[:5]).mean(), "have 5"),
        (lambda model: (model(X).mean(), {}), "not a tuple"),
    ],
)
def test_where_it_cannot_be_told_it_says_so_on_the_first_step(loss_of, message):
    model = Net()
    ams = AMS(model, epochs=200, watch=True)
    with pytest.raises(UserError, match=message):
        ams.add_to(loss_of(model), X, Y)
    with pytest.raises(UserError, match="watch=True"):
        AMS(model, epochs=200).add_to(model(X).mean(), X, Y)


@pytest.mark.parametrize("options", [{"weight": 0, "interval": 1}, {"interval": 100}])
def test_without_a_term_watching_changes_no_bit(options):
    states = []
    for watch in (False, True):
        torch.manual_seed(0)
        model = Net(dropout=0.2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ams = AMS(model, watch=watch, **options)
        for _ in range(3):
            optimizer.zero_grad()
            loss = clean_last(model, X, Y)[0]
            (ams.add_to(loss, X, Y) if watch else loss).backward()
            optimizer.step()
            ams.end_epoch()
        states.append(model.state_dict())
    assert same_state(*states)


def test_copies_and_pickles_are_not_watched_and_nothing_is_kept_alive():
    model = Net()
    ams = AMS(model, interval=1, watch=True)
    file = io.BytesIO()
    torch.save(model, file)
    for other in (AveragedModel(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with pytest.raises(UserError, match="no pass"):
            ams.add_to(other(X.flip(2)).mean(), X, Y)
    x = X.clone()
    model(x)
    alive = weakref.ref(x)
    del x
    assert alive() is None
    del ams
    gc.collect()
    assert not model._forward_hooks and not model._load_state_dict_post_hooks


@pytest.mark.parametrize(
    ("logits_of", "message"),
    [
        (lambda model, x_adv: model(X), "logits of the adversarial batch"),
        (lambda model, x_adv: model(normalise(x_adv)), "rescaled"),
    ],
)
def test_loss_notices_logits_that_came_from_something_else(logits_of, message):
    model = Net(dropout=0.5)
    ams = AMS(model, epochs=200)
    x_adv = attack(model, X, Y)
    with pytest.raises(UserError, match=message):
        ams.loss(x_adv, logits_of(model, x_adv), Y)
    assert AMS(model, epochs=200, check=False).loss(x_adv, logits_of(model, x_adv), Y) == 0


def test_that_check_accepts_derived_logits_and_then_leaves_the_model():
    model = Net()
    ams = AMS(model, epochs=200)
    x_adv = attack(model, X, Y)
    for logits in (
        model(x_adv) / 2,
        model(torch.cat([X, x_adv]))[16:],
        model(x=x_adv.contiguous(memory_format=torch.channels_last)),
    ):
        ams.loss(x_adv, logits, Y)
    assert not model._forward_hooks and not model._load_state_dict_post_hooks
    ams.end_epoch()
