import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms import functional as reference

from ams_addon.data import augment
from ams_addon.training import Batches, MixedBatches, Pool, Schedule


def numbered(count, label=0):
    return Pool(torch.arange(count).float().view(-1, 1, 1, 1) / 1000, torch.full((count,), label))


def test_an_epoch_is_one_shuffled_pass_whether_resident_or_streamed():
    images = torch.randint(256, (50, 3, 4, 4), dtype=torch.uint8)
    rows = np.arange(5, 45)
    pools = Pool(images, torch.arange(50), rows), Pool(images.numpy(), np.arange(50, dtype=np.uint8), rows)
    resident, streamed = (list(Batches(pool, 16).epoch(1)) for pool in pools)
    assert [len(batch.x) for batch in resident] == [16, 16, 8]
    assert sorted(torch.cat([batch.y for batch in resident]).tolist()) == rows.tolist()
    for first, second in zip(resident, streamed, strict=True):
        assert torch.equal(first.x, images[first.y] / 255) and torch.equal(first.y, first.index + 5)
        assert all(map(torch.equal, first.tensors(), second.tensors()))
    assert not torch.equal(resident[0].y, next(Batches(pools[0], 16).epoch(2)).y)


def test_a_last_batch_of_one_is_left_out_with_a_notice(caplog):
    assert [len(batch.x) for batch in Batches(numbered(17), 8).epoch(1)] == [8, 8]
    assert "leaves out 1" in caplog.text


def test_mixed_batches_hold_their_shares_and_real_passes_run_across_epochs():
    mixer = MixedBatches(numbered(60), numbered(500, label=1), 20, fraction=0.7)
    batches = [batch for epoch in range(1, 8) for batch in mixer.epoch(epoch)]
    assert len(mixer) == 3 and all(batch.y.tolist() == [0] * 6 + [1] * 14 for batch in batches)
    real = (1000 * torch.cat([batch.x[:6].flatten() for batch in batches])).round().tolist()
    assert sorted(real[:60]) == sorted(real[60:120]) == list(range(60)) and real[:60] != real[60:120]
    assert len(MixedBatches(numbered(60), numbered(9), 20, fraction=0.5, full_pass=True)) == 6


def test_crop_and_flip_draws_from_exactly_the_162_crops():
    image = torch.rand(1, 2, 6, 6)
    crops = F.pad(image, (4,) * 4).unfold(2, 6, 1).unfold(3, 6, 1).permute(0, 2, 3, 1, 4, 5).reshape(81, 2, 6, 6)
    expected = torch.cat([crops, crops.flip(3)]).unique(dim=0)
    assert torch.equal(augment.crop_and_flip(image.expand(4000, -1, -1, -1)).unique(dim=0), expected)


@pytest.mark.parametrize("turns", [-0.1, 0.0, 0.07, 0.5])
def test_hue_and_luminance_match_torchvision(turns):
    x = torch.cat([torch.rand(3, 3, 8, 8), torch.full((1, 3, 8, 8), 0.3)])
    torch.testing.assert_close(augment.shift_hue(x, torch.tensor(turns)), reference.adjust_hue(x, turns))
    torch.testing.assert_close(augment.luminance(x), reference.rgb_to_grayscale(x), atol=1e-3, rtol=0)


def test_resized_crops_cover_the_areas_that_torchvisions_do():
    from torchvision.transforms import RandomResizedCrop

    ramp = torch.linspace(0, 1, 64).expand(64, 64)
    x = torch.stack([ramp, ramp.T]).expand(2000, -1, -1, -1)
    views = augment.resized_crop_and_flip(x)
    areas = (views.amax((2, 3)) - views.amin((2, 3))).prod(1)
    boxes = torch.tensor([RandomResizedCrop.get_params(x[0], (0.2, 1), (3 / 4, 4 / 3))[2:] for _ in range(2000)])
    assert areas.mean().item() == pytest.approx((boxes.prod(1) / 64**2).mean().item(), abs=0.02)
    assert (views[:, 0, 0, 0] > views[:, 0, 0, -1]).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("schedule", "build"),
    [
        (Schedule(), lambda sgd: torch.optim.lr_scheduler.MultiStepLR(sgd, [100, 150])),
        (Schedule("cosine", floor=0.01), lambda sgd: torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 200, 0.01)),
        (
            Schedule("onecycle", warmup=0.025),
            lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 1, 200, pct_start=0.025),
        ),
    ],
)
def test_schedules_match_pytorchs(schedule, build):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
    scheduler, group = build(sgd), sgd.param_groups[0]
    for epoch in range(200):
        factor, momentum = schedule.at(7 * epoch + 3, 7, 200)
        assert (factor, momentum or 0.9) == pytest.approx((group["lr"], group["momentum"]))
        scheduler.step()


@pytest.mark.parametrize("kind", ["steps", "cosine", "onecycle"])
def test_a_one_epoch_run_still_has_a_rate(kind):
    assert Schedule(kind, warmup=0.025).at(5, 10, 1)[0] == 1
