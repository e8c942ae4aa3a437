"""What stock ART can do with a classifier's defences, it can do with us attached."""

import numpy as np
import pytest
import safetensors.torch
import torch
from art.defences import postprocessor, preprocessor
from torch import nn

from ams_adapters.art import with_ams
from hosts import ART_TRAINERS, classifier
from support import Net, digits, same_state

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = (tensor.numpy() for tensor in digits(24))
ON_THE_CPU = {"channels_first": True, "device_type": "cpu"}
DEFENCES = {
    "squeezing": lambda: preprocessor.FeatureSqueezing((0, 1), 4, apply_fit=True),
    "smoothing": lambda: preprocessor.SpatialSmoothing(channels_first=True, apply_fit=True),
    "gaussian": lambda: preprocessor.GaussianAugmentation(0.05, clip_values=(0, 1)),
    "cutout": lambda: preprocessor.CutoutPyTorch(2, **ON_THE_CPU),
    "mixup": lambda: preprocessor.MixupPyTorch(10, device_type="cpu"),
    "label smoothing": preprocessor.LabelSmoothing,
    "rounding": postprocessor.Rounded,
}


def trained(kind, defence, **ams):
    torch.manual_seed(0)
    np.random.seed(0)
    place = "postprocessing_defences" if defence == "rounding" else "preprocessing_defences"
    trainer = ART_TRAINERS[kind](classifier(**{place: DEFENCES[defence]()}), None)
    if ams:
        with_ams(trainer, interval=1, **ams)
    trainer.fit(X, np.eye(10, dtype=np.float32)[Y], batch_size=12, nb_epochs=2)
    return trainer


@pytest.mark.parametrize("defence", DEFENCES)
@pytest.mark.parametrize("kind", ["half", "trades", "awp-pgd", "fbf"])
def test_a_defence_that_works_in_stock_art_works_with_ams(kind, defence):
    try:
        stock = trained(kind, defence).classifier.model.state_dict()
    except (RuntimeError, ValueError, TypeError, IndexError, NotImplementedError):
        pytest.skip("stock ART cannot train with it")
    assert same_state(trained(kind, defence, weight=0).classifier.model.state_dict(), stock)
    for fast in (False, True):
        trainer = trained(kind, defence, fast=fast)
        assert len(trainer.ams.bank) == 2 and not same_state(trainer.classifier.model.state_dict(), stock)


def test_fast_hands_the_model_back_in_its_own_layout(bf16):
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 1, 3, padding=1), Net())
    with_ams(ART_TRAINERS["trades"](classifier(model), None), fast=True).fit(X, Y, nb_epochs=2)
    assert safetensors.torch.save(model.state_dict()) and model[1].weight.dtype == torch.float32
