import pytest
import torch
import torchattacks
from torch import nn

from ams_adapters.torchattacks import wrap_attack
from ams_addon import UserError
from ams_addon.attacks import ThreatModel
from ams_addon.methods import TRADES, AMSPart
from ams_addon.training import Batches, Pool, Trainer
from support import Net, digits

X, Y = digits(200)


def modes(model):
    return [module.training for module in model.modules()]


def test_any_callable_is_made_to_leave_no_trace():
    model = Net()
    model.norm.eval()

    def untidy(x, y):
        torch.manual_seed(5)
        nn.functional.cross_entropy(model.train()(x), y).backward()
        raise KeyError

    before, random_state = modes(model), torch.get_rng_state()
    with pytest.raises(KeyError):
        wrap_attack(untidy, model)(X, Y)
    assert (
        modes(model) == before and torch.equal(torch.get_rng_state(), random_state) and model.conv.weight.grad is None
    )


@pytest.mark.parametrize("name", ["PGD", "PGDL2", "TPGD"])
def test_it_gives_the_librarys_examples_with_fresh_starts_and_frozen_batchnorm_left_frozen(name):
    model = Net()
    attack, random_state = getattr(torchattacks, name)(model), torch.get_rng_state()
    expected = attack(X, Y)
    torch.set_rng_state(random_state)
    model.norm.eval()
    wrapped, before = wrap_attack(attack), modes(model)
    with torch.no_grad():
        first, second = wrapped(X, Y), wrapped(X, Y)
    assert torch.equal(first, expected) and not torch.equal(first, second)
    assert modes(model) == before and torch.equal(torch.get_rng_state(), random_state)


def test_normalised_input_must_be_declared():
    attack, normalised = torchattacks.PGD(Net()), (X - 0.5) / 0.25
    with pytest.raises(UserError, match="outside"):
        wrap_attack(attack)(normalised, Y)
    attack.set_normalization_used([0.5], [0.25])
    with pytest.raises(ValueError, match="batch_size"):
        wrap_attack(attack)(normalised, Y[:3])
    assert (wrap_attack(attack)(normalised, Y) - normalised).abs().max().item() == pytest.approx(
        8 / 255 / 0.25, abs=1e-5
    )
    with pytest.raises(UserError, match="8/255"):
        wrap_attack(torchattacks.PGD(Net(), eps=8))


def test_an_unfit_attack_is_named_and_cannot_reseed_the_loop():
    with pytest.warns(UserWarning, match="APGD is unfit"):
        wrapped = wrap_attack(torchattacks.APGD(Net()))
    torch.manual_seed(7)
    random_state = torch.get_rng_state()
    wrapped(X, Y)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_serves_our_own_trainer_on_a_channels_last_model():
    model, x = nn.Sequential(nn.Conv2d(3, 1, 1), Net()), X.expand(-1, 3, -1, -1)
    objective = TRADES(wrap_attack(torchattacks.PGDL2(model, eps=0.2, steps=2)), threat=ThreatModel("L2", 0.2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = Batches(Pool(x, Y), 20)
    history = Trainer(
        model, objective, [AMSPart()], optimizer=optimizer, batches=batches, epochs=4, validation=(x, Y)
    ).fit()
    assert history[-1]["val_pgd20"] > 0.5 and history[-1]["teachers"] == 3


def test_validation_is_under_the_attacks_own_threat_or_asks_for_it():
    model = Net()
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "batches": Batches(Pool(X, Y), 20), "epochs": 2}
    objective = TRADES(wrap_attack(torchattacks.PGDL2(model, eps=3, alpha=1.5, steps=2)))
    assert objective.threat == ThreatModel("L2", 3)
    line = Trainer(model, objective, validation=(X, Y), **options).fit()[-1]
    assert line["val_pgd20"] == 0 < line["val_clean"]  # under ℓ∞ 8/255 most would survive
    with pytest.raises(UserError, match="threat=ThreatModel"):
        Trainer(model, TRADES(lambda x, y: x), validation=(X, Y), **options)


def test_it_works_in_inference_mode():
    attack = wrap_attack(torchattacks.PGD(Net()))
    with torch.inference_mode():
        assert (attack(X.clone(), Y.clone()) - X).abs().max().item() == pytest.approx(8 / 255)
