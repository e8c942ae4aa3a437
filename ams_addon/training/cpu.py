"""Ways round what PyTorch's CPU kernels do slowly. Each computes the same function as before."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ams_addon.snapshot import same_output, tensors_of

_CACHE_BYTES, _LARGEST_CHUNK_BYTES = 6 * 2**20, 24 * 2**20
_FEWEST_IMAGES = 16  # with fewer, the deep layers have too little work to share out


class Bf16Detours(TorchFunctionMode):
    """In bf16, two backward passes are many times slower than in float32: strided depthwise convolution's, and
    fused attention's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) == 7 and args[6] > 1 and args[3] not in (1, (1, 1)) and args[0].requires_grad:
            with torch.autocast("cpu", enabled=False):
                widened: list[Any] = [each.float() if isinstance(each, Tensor) else each for each in args]
                return func(*widened).bfloat16()
        if func is F.scaled_dot_product_attention and args and args[0].requires_grad:
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class _LargestActivation(TorchFunctionMode):
    size = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.linear):
            self.size = max(self.size, output.nbytes)
        return output


@torch.no_grad()
def images_per_chunk(run: Callable[[Tensor], Tensor], module: nn.Module, x: Tensor) -> float:
    """How many images keep an eval-mode pass in the processor's cache; infinite if samples affect each other."""
    with _LargestActivation() as largest:
        together = run(torch.stack([x[0], x[0] / 2 + 0.1]))
    if not same_output(together[0], run(torch.stack([x[0], x[0]]))[0]):
        return math.inf
    weight_bytes = sum(tensor.nbytes for tensor in tensors_of(module))  # each chunk reads all the weights again
    return max(2 * min(max(_CACHE_BYTES, weight_bytes / 6), _LARGEST_CHUNK_BYTES) / largest.size, _FEWEST_IMAGES)
