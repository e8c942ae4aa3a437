"""The model under attack: checked for the faults that inflate robust accuracy, and run in float32."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_adapters.robustbench.release import load_zoo_model
from ams_adapters.weights import load_model
from ams_addon.attacks.pgd import Classifier
from ams_addon.isolation import eval_mode
from ams_addon.outputs import looks_like_probabilities
from ams_addon.snapshot import frozen_copy, same_output, tensors_of, unwrap
from ams_addon.training import Acceleration
from ams_addon.training.frozen_norm import lighten_batchnorm

ModelSource = nn.Module | str | Path


def load_source(source: ModelSource, norm: str = "Linf", dataset: str = "cifar10") -> nn.Module:
    """A module as it is; a run's best checkpoint; a weights file; or a name in RobustBench's zoo."""
    if isinstance(source, nn.Module):
        return unwrap(source)
    if not isinstance(source, str | Path):
        raise TypeError(f"Expected a torch.nn.Module, a path or a zoo name, not a {type(source).__name__}.")
    path = Path(source)
    if is_zoo_name(path):
        model = load_zoo_model(str(source), dataset, norm)
    else:
        model = load_model(path / "best.safetensors" if path.is_dir() else path)
    return model.cuda() if torch.cuda.is_available() else model


def is_zoo_name(path: Path) -> bool:
    return not path.exists() and len(path.parts) == 1 and not path.suffix and path.name[0].isupper()


def weights_digest(model: nn.Module) -> str:
    hashed = hashlib.sha256(repr(model).encode())
    for tensor in tensors_of(model):
        hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    previous = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, allowed in zip(backends, previous, strict=True):
            backend.allow_tf32 = allowed


class Subject:
    """Use as a context manager; the caller's model is left as it was. `sample` is a few of the images."""

    def __init__(self, model: nn.Module, sample: Tensor, batch_size: int | None, device: torch.device | str | None):
        self._original, self._stack = model, ExitStack()
        self.device = torch.device(device or next((tensor.device for tensor in tensors_of(model)), "cpu"))
        self.sample = sample.to(self.device)
        at_32_pixels = 500 if self.device.type == "cuda" else 125
        self.batch_size = batch_size or min(max(at_32_pixels * 3072 // sample[0].numel(), 16), 4 * at_32_pixels)

    def __enter__(self) -> "Subject":
        with ExitStack() as stack:
            stack.enter_context(eval_mode(self._original))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            try:
                self.model = frozen_copy(self._original).to(self.device, torch.float32)
            except ValueError:  # a model that cannot be copied is attacked as it is
                self.model = self._original
            self._plain = Acceleration().engine(self.model)
            self.classes = self._check()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """The float32 output from which every verdict is taken."""
        with _without_tf32():
            return torch.cat([self._plain(chunk.clone()) for chunk in x.split(self.batch_size)])

    @cached_property
    def exact(self) -> Classifier:
        """The same float32 function, arranged for quick input gradients."""
        if self.model is self._original:
            return self._plain
        twin = frozen_copy(self.model)
        lighten_batchnorm(twin)
        return Acceleration(channels_last=True).checked(self.model, self.sample).engine(twin)

    @cached_property
    def quick(self) -> Classifier:
        """Half precision, where the hardware gains from it. It may search; it never judges."""
        acceleration = Acceleration.for_hardware(self.device)
        if self.model is self._original or not acceleration.checked(self.model, self.sample).bf16:
            return self.exact
        return self._stack.enter_context(acceleration.engine(frozen_copy(self.model)).frozen())

    def _check(self) -> int:
        try:
            first, second = self.logits(self.sample), self.logits(self.sample)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"The model cannot take images shaped {tuple(self.sample.shape)}: {error}") from error
        if first.ndim != 2 or len(first) != len(self.sample) or first.shape[1] < 2:
            raise ValueError(f"Expected logits [{len(self.sample)}, classes], and got {tuple(first.shape)}.")
        if first.isnan().any():
            raise ValueError("The model returns NaN.")
        if looks_like_probabilities(first):
            raise ValueError("The model returns probabilities, which blunt the attacks. Remove its softmax.")
        if not same_output(first, second):
            raise ValueError("The model is random even in eval mode, so these attacks would overrate it.")
        return first.shape[1]
