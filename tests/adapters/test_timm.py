import copy

import pytest
import timm
import torch
from timm.data import Mixup
from timm.utils import ModelEmaV3

from ams_adapters.timm import create_model
from ams_addon import AMS, UserError
from ams_addon.attacks import PGD
from support import ams_oracle, nudge

FAMILIES = {  # a member of each, and the side of its last feature map (or its tokens) at 32 and 64 pixels
    "resnet18": (4, 4),
    "wide_resnet50_2": (4, 4),
    "convnext_atto": (4, 4),
    "efficientnet_b0": (2, 4),
    "regnety_002": (2, 4),
    "mobilenetv3_small_050": (2, 4),
    "nf_resnet26": (4, 4),
    "dm_nfnet_f0": (4, 4),
    "vgg11_bn": (1, 2),
    "vit_tiny_patch16_224": (65, 65),
    "deit_tiny_distilled_patch16_224": (66, 66),
    "swin_tiny_patch4_window7_224": (2, 2),
    "levit_128s": (16, 16),
}
Y = torch.tensor([3, 7])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_suits_small_images_and_can_be_attacked_and_taught(name):
    for size, side in zip((32, 64), FAMILIES[name], strict=True):
        with torch.device("meta"):
            model = create_model(name, image_size=size).eval()
            features = model.net.forward_features(model.resized(torch.rand(2, 3, size, size)))
        assert features.shape[1 if features.ndim == 3 else 2] == side
    model, x = create_model(name), torch.rand(2, 3, 32, 32)
    ams = AMS(model, interval=1)
    x_adv = PGD(steps=1)(model.eval(), x, Y)  # after which LeViT resists deepcopy
    ams.end_epoch()
    torch.testing.assert_close(ams.bank(x_adv)[0], model(x_adv))
    assert ams.loss(x_adv, model.train()(x_adv), Y).requires_grad


def test_resnet18_becomes_the_cifar_resnet18():
    assert sum(parameter.numel() for parameter in create_model("resnet18").parameters()) == 11_173_962


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'convnext_atto'"):
        create_model("convnext_ato")


@pytest.mark.parametrize(
    "name", ["convnext_atto", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "levit_128s"]
)
@pytest.mark.filterwarnings("ignore:torch.searchsorted", "ignore:Using a non-tuple")  # in timm's resampling
def test_imagenet_shaped_weights_load_into_the_small_image_variant(name, tmp_path):
    source = timm.create_model(name)
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    model = create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": str(tmp_path / "weights.pth"), "custom_load": False}
    )
    key = [key for key in source.state_dict() if key.endswith("weight") and "head" not in key][-1]
    assert torch.equal(model.net.state_dict()[key], source.state_dict()[key])
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.full
def test_real_pretrained_weights():
    reference, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.rand(2, 3, 224, 224)
    mean, std = (torch.tensor(reference.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(create_model("resnet18.a1_in1k", 1000, 224, True).eval()(x), reference((x - mean) / std))
    small = create_model("resnet18.a1_in1k", pretrained=True).net
    assert torch.equal(small.layer4[1].conv2.weight, reference.layer4[1].conv2.weight)
    sums = [stem.weight.sum((2, 3)).flatten() for stem in (small.conv1, reference.conv1)]
    assert torch.cosine_similarity(*sums, dim=0) > 0.8  # the shrunken stem still answers to the same colours


def test_ams_beside_timms_ema_and_mixup():
    model, x, y = create_model("resnet10t"), torch.rand(8, 3, 32, 32), torch.arange(8)
    ema, ams, teachers = ModelEmaV3(model, decay=0.5), AMS(model, weight=1, interval=1), []
    x, soft = Mixup(mixup_alpha=1.0, num_classes=10)(x, y)
    for _ in range(2):
        nudge(model)
        ema.update(model)
        ams.end_epoch()
        teachers.append(copy.deepcopy(model).eval()(x).double().softmax(1))
    q, logits = torch.stack(teachers), model(x)
    weights = (q * soft).sum(2) / (q * soft).sum((0, 2))
    expected = (weights * (q * (q / logits.softmax(1)).log()).sum(2)).sum(0).mean()
    assert ams.loss(x, logits, soft).item() == pytest.approx(expected.item(), rel=1e-4)

    averaged = AMS(ema.module, weight=1, interval=1)
    averaged.end_epoch()
    assert averaged.loss(x, logits, y).item() == pytest.approx(ams_oracle(logits, ema.module(x)[None], y)[0], rel=1e-4)


def test_distilled_deit_returns_a_tuple_only_in_training():
    model, x = create_model("deit_tiny_distilled_patch16_224", depth=1), torch.rand(2, 3, 32, 32)
    model.net.set_distilled_training(True)
    ams = AMS(model, weight=1, interval=1, select=lambda heads: sum(heads) / 2)
    ams.end_epoch()
    assert ams.loss(x, model(x), Y).item() == pytest.approx(0, abs=1e-6)
