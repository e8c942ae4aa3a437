"""Versions, devices, and the known ways in which our peers' installs break."""

import importlib.util
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
from packaging.version import Version

from ams_adapters.robustbench.release import OVERWRITTEN_CURE, is_overwritten
from ams_addon.training import Acceleration

_PACKAGES = ("ams-addon", "torch", "torchvision", "numpy", "adversarial-robustness-toolbox", "torchattacks", "timm")
_PACKAGES_OF_EXTRAS = ("pyautoattack", "robustbench", "lightning", "huggingface_hub", "requests", "setuptools")


@dataclass(frozen=True)
class Fault:
    """What is broken, and the command that mends it."""

    description: str
    cure: str


def describe() -> Iterator[tuple[str, str]]:
    """Each package's version and each device's acceleration, by name."""
    yield "system", platform.platform()
    yield "python", platform.python_version()
    for name in (*_PACKAGES, *_PACKAGES_OF_EXTRAS):
        yield name, str(_version(name) or "not installed")
    yield "cpu", f"{torch.get_num_threads()} threads; training uses {Acceleration.for_hardware(torch.device('cpu'))}"
    if torch.cuda.is_available():
        yield "cuda", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        card = torch.cuda.get_device_properties(index)
        long_run = Acceleration.for_hardware(device, steps=10**6)
        yield str(device), f"{card.name}, {card.total_memory / 2**30:.0f} GiB; a long run uses {long_run}"
    if torch.backends.mps.is_available():
        yield "mps", f"Apple's GPU; training uses {Acceleration.for_hardware(torch.device('mps'))}"


def faults() -> Iterator[Fault]:
    """Each fault that is present."""
    art = _version("adversarial-robustness-toolbox")
    if art and art.release[:2] != (1, 20):
        yield Fault(f"ART {art} is not supported.", 'pip install "adversarial-robustness-toolbox>=1.20,<1.21"')
    yield from _torchattacks_faults()
    timm = _version("timm")
    hub = _version("huggingface_hub")
    if timm and hub and timm < Version("1.0.21") and hub.major >= 2:
        description = f"timm {timm} cannot load pretrained weights with huggingface_hub {hub}."
        yield Fault(description, 'pip install "huggingface_hub<2"')
    if _version("robustbench"):
        yield from _robustbench_faults()
    if error := _import_error("torchvision"):
        yield Fault(f"torchvision does not import ({error}).", "pip install --upgrade torch torchvision")
    elif timm and (error := _import_error("timm")):
        yield Fault(f"timm {timm} does not import ({error}).", "pip install --upgrade timm")


def advice() -> Iterator[str]:
    """What is no fault, but will surprise."""
    if _version("robustbench") and importlib.util.find_spec("autoattack") is None:
        yield (
            "A plain `import robustbench` fails in its PyPI release, for lack of `autoattack`. "
            "Use ams_adapters.robustbench.import_robustbench()."
        )


def _torchattacks_faults() -> Iterator[Fault]:
    attacks = _version("torchattacks")
    requests = _version("requests")
    if attacks and attacks < Version("3.5.1"):
        description = f"pip backed off to torchattacks {attacks}, over a pin on requests."
        yield Fault(description, "pip install --no-deps torchattacks==3.5.1")
    if attacks and requests and requests < Version("2.26"):
        description = f"torchattacks, which never imports requests, downgraded it to {requests}."
        yield Fault(description, "pip install --upgrade requests")


def _robustbench_faults() -> Iterator[Fault]:
    if importlib.util.find_spec("robustbench") is None or is_overwritten():
        yield Fault("Installing or removing torchattacks has overwritten the robustbench package.", OVERWRITTEN_CURE)
    if importlib.util.find_spec("pkg_resources") is None:
        yield Fault("robustbench imports pkg_resources, which setuptools 82 removed.", 'pip install "setuptools<82"')


def _import_error(name: str) -> Exception | None:
    """What importing the package raises, as it does beside a torch that it was not made for."""
    try:
        importlib.import_module(name)
    except (ImportError, RuntimeError, AttributeError) as error:
        return error
    return None


def _version(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None
