import pytest
import torch

from ams_adapters.networks import ModelSpec

COUNTS = {
    "preactresnet18": 11_172_170,
    "resnet18": 11_173_962,
    "wrn-28-10": 36_479_194,
    "wrn-34-10": 46_160_474,
    "wrn-28-10-swish": 36_479_194,
    "vgg16": 14_728_266,
    "vit": 5_362_762,
}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts_and_other_image_sizes(name):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in ModelSpec(name).build().parameters()) == COUNTS[name]
        for size, channels in ((64, 3), (28, 1)):
            assert ModelSpec(name, 200, size, channels).build()(torch.rand(2, channels, size, size)).shape == (2, 200)
