import copy
import itertools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ams_addon import UserError
from ams_addon.attacks import PGD
from ams_addon.forgetting import ForgettingTracker
from ams_addon.methods import PGDAT, AMSPart
from ams_addon.training import Batches, Pool, Trainer
from support import Net, same_state
from trainers import THREAT, X, Y, trainer_for


def test_it_learns_logs_and_keeps_the_best_epoch(bf16):
    trainer, states = trainer_for([AMSPart(interval=2)], epochs=6), []
    assert trainer.step.acceleration.bf16 == bf16
    random_state = torch.get_rng_state()
    history = trainer.fit(on_epoch=lambda _: states.append(copy.deepcopy(trainer.step.model.state_dict())))
    assert [line["teachers"] for line in history] == [0, 0, 1, 1, 2, 2]
    assert history[-1]["val_clean"] > history[-1]["val_pgd20"] > 0.5 and history[0]["train_images"] == 300
    scores = [line["val_pgd20"] for line in history]
    assert same_state(trainer.best_state, states[scores.index(max(scores))])
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("part", [AMSPart(weight=0, interval=1), ForgettingTracker(stages=2, size=50)])
def test_idle_ams_and_the_tracker_leave_training_bit_identical(part):
    plain, other = trainer_for(), trainer_for([part])
    plain.fit(), other.fit()
    assert same_state(plain.step.model.state_dict(), other.step.model.state_dict())


def test_any_data_loader_will_do(caplog):
    loader = DataLoader(TensorDataset(X[:301], Y[:301].int()), batch_size=50, shuffle=True)
    history = trainer_for(batches=loader).fit()
    assert (
        history[-1]["val_clean"] > 0.5 and history[-1]["train_images"] == 300 and "batch of one sample" in caplog.text
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": Batches(Pool(4 * X - 2, Y))}, "normalise inside the model"),
        ({"batches": Batches(Pool(X, Y + 1))}, "10 is not a class"),
        ({"model": nn.Sequential(Net(), nn.Softmax(1))}, "probabilities"),
    ],
)
def test_faults_are_named_before_training(options, message):
    with pytest.raises(UserError, match=message):
        trainer_for(**options)


@pytest.mark.parametrize(
    "collate",
    [
        lambda x, y: {"image": x, "label": y, "name": ["a"] * len(x)},
        lambda x, y: (x, torch.eye(10)[y]),
        lambda x, y: {"pixel_values": x, "labels": y[:, None]},
    ],
)
def test_dict_batches_and_one_hot_labels_train_as_plain_ones(collate):
    pairs = list(zip(X.split(50), Y.split(50), strict=True))
    plain, other = (trainer_for(batches=each, epochs=1) for each in (pairs, list(itertools.starmap(collate, pairs))))
    assert plain.fit()[0]["loss"] == other.fit()[0]["loss"]


@pytest.mark.parametrize(
    ("build", "unit"),
    [
        (lambda sgd: torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 3), "epoch"),
        (lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 0.2, total_steps=12), "step"),
    ],
)
def test_a_torch_scheduler_gives_the_rates_of_a_plain_loop(build, unit):
    reference = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9)
    scheduler, expected = build(reference), []
    for step in range(1, 13):
        expected.append(reference.param_groups[0]["lr"])
        reference.step()
        if unit == "step" or step % 4 == 0:
            scheduler.step()
    model, used = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = build(optimizer)
    optimizer.register_step_pre_hook(lambda *_: used.append(optimizer.param_groups[0]["lr"]))
    options = {"batches": Batches(Pool(X, Y), 100), "epochs": 3, "schedule": schedule}
    Trainer(model, PGDAT(PGD(THREAT, 1)), optimizer=optimizer, **options).fit()
    assert used == pytest.approx(expected)


def test_the_model_is_handed_back_in_its_own_layout(bf16):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 1, 3, padding=1), Net())
    memory = model[1].weight.data_ptr()
    trainer_for(model=model, epochs=1).fit()
    assert model[1].weight.data_ptr() == memory and safetensors.torch.save(model.state_dict())


class NanGradient(Net):
    def forward(self, x):
        return super().forward(x + 0 * (x - x.detach()).abs().sqrt())


def test_a_model_whose_input_gradients_are_nan_stops():
    with pytest.raises(UserError, match="gradient is NaN"):
        trainer_for(model=NanGradient()).fit()
