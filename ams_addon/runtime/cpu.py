"""Ways round what PyTorch's CPU kernels do slowly. Each computes the same function as before."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ams_addon.contract.logits import Classifier, mixes_samples
from ams_addon.modules import tensors_of

_CACHE_BYTES = 6 * 2**20
_LARGEST_CHUNK_BYTES = 24 * 2**20
_FEWEST_IMAGES = 16  # with fewer, the deep layers have too little work to share out


class AvoidSlowBf16Kernels(TorchFunctionMode):
    """Avoids two bf16 backward passes that are many times slower than in float32.

    They are those of strided depthwise convolution and of fused attention.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and _is_strided_and_grouped(args) and args[0].requires_grad:
            widened: list[Any] = [each.float() if isinstance(each, Tensor) else each for each in args]
            with torch.autocast("cpu", enabled=False):
                return func(*widened).bfloat16()
        if func is F.scaled_dot_product_attention and args and args[0].requires_grad:
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _is_strided_and_grouped(arguments: tuple[Any, ...]) -> bool:
    if len(arguments) != 7:
        return False
    _input, _weight, _bias, stride, _padding, _dilation, groups = arguments
    return groups > 1 and stride not in (1, (1, 1))


class _LargestActivation(TorchFunctionMode):
    nbytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear):
            self.nbytes = max(self.nbytes, output.nbytes)
        return output


@torch.no_grad()
def images_per_chunk(run: Classifier, module: nn.Module, x: Tensor) -> float:
    """How many images keep an eval-mode pass in the processor's cache; infinite if samples affect each other."""
    with _LargestActivation() as largest:  # in a batch of two
        if mixes_samples(run, x):
            return math.inf
    weight_bytes = sum(tensor.nbytes for tensor in tensors_of(module))  # each chunk reads all the weights again
    chunk_bytes = min(max(_CACHE_BYTES, weight_bytes / 6), _LARGEST_CHUNK_BYTES)
    return max(2 * chunk_bytes / largest.nbytes, _FEWEST_IMAGES)
