import copy

import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod
from art.data_generators import NumpyDataGenerator
from art.defences import trainer as art
from torch import nn

from ams_adapters.art import with_ams, without_ams
from ams_addon import UserError
from ams_addon.methods import PGDAT, TRADES, AWPPart
from ams_addon.training import Acceleration
from hosts import ART_TRAINERS, EPS, art_pgd, classifier
from support import Net, digits, make_step, same_state

X, Y = (tensor.numpy() for tensor in digits(24))


def build(kind, model=None, folder=None, **options):
    return ART_TRAINERS[kind](classifier(model, **options), folder)


def test_the_default_interval_comes_from_the_first_fit():
    trainer = build("trades")
    assert with_ams(trainer) is trainer
    with pytest.raises(UserError, match="interval= or epochs="):
        trainer.fit(X, Y, nb_epochs=1)
    trainer.fit(X, Y)
    assert (trainer.ams.bank.interval, len(trainer.ams.bank)) == (2, 10)


def test_the_wrap_can_be_undone_and_leaves_nothing_behind_even_after_a_failure():
    trainer = build("trades")
    model, attributes = trainer.classifier.model, set(vars(trainer))
    with_ams(trainer, interval=1, fast=True)
    with pytest.raises(UserError, match="already has AMS"):
        with_ams(trainer)
    with pytest.raises((RuntimeError, UserError)):
        trainer.fit(X[:, :, :5], Y, nb_epochs=1)
    without_ams(trainer)
    assert set(vars(trainer)) == attributes and trainer.classifier.model is model
    assert not trainer.classifier.loss._forward_hooks and "generate" not in vars(trainer._attack)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (lambda: object.__new__(art.AdversarialTrainerCertifiedPytorch), "certified bounds"),
        (lambda: object.__new__(art.AdversarialTrainerCertifiedIBPPyTorch), "interval bounds"),
        (lambda: art.DPInstaHideTrainer(classifier(), []), "no adversarial examples"),
        (classifier, "not a PyTorchClassifier"),
        (lambda: build("trades", loss=nn.functional.cross_entropy), "must be a module"),
    ],
)
def test_a_trainer_to_which_ams_does_not_apply_is_refused_at_once(trainer, message):
    with pytest.raises(UserError, match=message):
        with_ams(trainer())


@pytest.mark.parametrize("kind", ["trades", "awp-pgd"])
def test_a_standard_scheduler_works_where_art_rejects_it(kind):
    trainer = build(kind)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(trainer.classifier.optimizer, [1, 5])
    with pytest.raises(ValueError, match="Invalid Pytorch scheduler"):
        trainer.fit(X, Y, nb_epochs=2, scheduler=scheduler)
    with_ams(trainer).fit(X, Y, batch_size=8, nb_epochs=2, scheduler=scheduler)
    assert scheduler.get_last_lr() == pytest.approx([0.005])


@pytest.mark.parametrize("kind", ["trades", "fbf"])
def test_a_convolutional_sequential_works_where_art_crashes(kind):
    def trainer():
        return build(kind, nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 10)))

    with pytest.raises(RuntimeError):
        trainer().fit(X, np.eye(10)[Y], nb_epochs=1)
    wrapped = with_ams(trainer())
    wrapped.fit(X, Y, nb_epochs=3)
    assert len(wrapped.ams.bank) == 3


@pytest.mark.parametrize("clip_values", [(0, 1), None])
def test_a_default_radius_of_8_on_unit_images_is_refused_with_the_cure(clip_values):
    target = classifier(clip_values=clip_values)
    with pytest.raises(UserError, match="8/255"):
        with_ams(art.AdversarialTrainerMadryPGD(target)).fit(X, Y)
    with pytest.raises(UserError, match="8/255"):
        with_ams(art.AdversarialTrainerFBFPyTorch(target)).fit_generator(NumpyDataGenerator(X, Y, 8))
    with_ams(art.AdversarialTrainerMadryPGD(classifier(clip_values=(0, 255)), max_iter=1)).fit(255 * X, Y, nb_epochs=2)


@pytest.mark.parametrize("kind", ART_TRAINERS)
def test_fast_trains_with_every_trainer(kind, tmp_path, caplog, bf16):
    x, y = (tensor.numpy() for tensor in digits(200))
    trainer = with_ams(build(kind, folder=tmp_path), fast=True)
    trainer.fit(x, y, batch_size=20, nb_epochs=4)
    assert (trainer.classifier.predict(x).argmax(1) == y).mean() > 0.5 and len(trainer.ams.bank) == 4
    assert ("does not cover" in caplog.text) == (kind == "fbf")


@pytest.mark.parametrize("norm", [np.inf, 2])
def test_fast_crafts_what_arts_pgd_crafts(norm, monkeypatch):
    monkeypatch.setattr(Acceleration, "for_hardware", lambda *_: Acceleration())  # float32, to compare pixels
    crafted = []
    for fast in (False, True):
        torch.manual_seed(0)
        np.random.seed(0)
        target = classifier(Net())
        trainer = art.AdversarialTrainer(target, art_pgd(target, norm=norm, num_random_init=0, max_iter=4), ratio=1)
        monkeypatch.setattr(target, "fit", lambda x, y, fit=target.fit, **more: (crafted.append(x), fit(x, y, **more)))
        with_ams(trainer, interval=1, fast=fast).fit(X, Y, nb_epochs=1)
    assert np.isclose(*crafted, atol=1e-5).mean() > 0.995


@pytest.mark.parametrize(
    ("attack", "named"),
    [
        (lambda target: art_pgd(target, decay=0.5), "momentum"),
        (lambda target: art_pgd(target, num_random_init=2), "restarts"),
        (lambda target: art_pgd(target, norm=1), "norm=1"),
        (lambda target: FastGradientMethod(target, eps=EPS), "FastGradientMethod"),
    ],
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # in ART's restarts
def test_settings_that_fast_does_not_cover_stay_with_art_and_are_named_once(attack, named, caplog):
    target = classifier()
    with_ams(art.AdversarialTrainerTRADESPyTorch(target, attack(target), 6.0), fast=True).fit(X, Y, nb_epochs=2)
    assert sum(named in record.message for record in caplog.records if record.name == "ams") == 1


@pytest.mark.parametrize(("mode", "objective"), [("PGD", PGDAT), ("TRADES", TRADES)])
def test_our_awp_takes_the_step_that_arts_takes(mode, objective):
    class Matrices(nn.Module):  # ART also perturbs biases and BatchNorm, which the paper leaves alone
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(1, 4, 3, bias=False), nn.Linear(144, 10, bias=False)

        def forward(self, x):
            return self.linear(self.conv(x).tanh().flatten(1))

    ours = Matrices()
    theirs, start = classifier(copy.deepcopy(ours), preprocessing=None), copy.deepcopy(ours.state_dict())
    attack = art_pgd(theirs, num_random_init=0)
    step, batch = make_step(
        ours, objective(lambda x, y: torch.tensor(attack.generate(x.numpy(), y.numpy()))), [AWPPart(0.05)], lr=0.05
    )
    step(batch)
    trainer = art.AdversarialTrainerAWPPyTorch(theirs, classifier(Matrices()), attack, mode, 0.05, 6.0, 0)
    trainer.fit(batch.x.numpy(), batch.y.numpy(), nb_epochs=1)
    torch.testing.assert_close(ours.state_dict(), theirs.model.state_dict(), atol=1e-6, rtol=1e-4)
    assert not same_state(start, ours.state_dict())
