"""A model that the user's own code builds: `mine.py:build` or `pkg.module:build`.

A file that names such code was perhaps made by someone else. It runs only if this user has named or trusted it before.
"""

import importlib
import inspect
import re
import sys
import tokenize
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from torch import nn

from ams_adapters.cache import cache_folder, cache_path
from ams_addon.contract.errors import UserError, first_line, unknown
from ams_addon.networks.wrapped import call_builder
from ams_addon.storage.digest import digest, file_digest

_NAME = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<function>\w+)")
_trusted_in_this_process: set[str] = set()


def is_user_code(name: str) -> bool:
    """Whether a model's name has that form."""
    return _NAME.fullmatch(name) is not None and not name.startswith(("timm/", "hf/"))


def absolute_name(name: str) -> str:
    """The name with any file in it given in full, so that it means the same from every folder."""
    module, _, function = name.rpartition(":")
    is_file = is_user_code(name) and module.endswith(".py")
    return f"{Path(module).expanduser().absolute()}:{function}" if is_file else name


@dataclass(frozen=True)
class UserCode:
    """Where a function `build(num_classes)` is.

    Args:
        name: as the user gave it, with any file in full.
        folder: where its imports are looked for first.
        source: a file's text. This copy is what runs, so that later edits cannot change a trained model.
    """

    name: str
    folder: str = ""
    source: str | None = None

    @classmethod
    def read(cls, name: str) -> "UserCode":
        """The code as it is now. Nothing runs."""
        name = absolute_name(name)
        module = name.rpartition(":")[0]
        if not module.endswith(".py"):
            return cls(name, str(Path.cwd()))
        if not Path(module).is_file():
            raise UserError(f"There is no file {module} to build the model from.")
        with _reported(name), tokenize.open(module) as file:
            return cls(name, str(Path(module).parent), file.read())

    def trust(self) -> "UserCode":
        """Remember that this user lets exactly this code run. Returns it."""
        _trusted_in_this_process.add(self._digest)
        with suppress(OSError):  # without a cache, it lasts for this process
            (cache_folder("trusted") / self._digest).touch()
        return self

    def check_trusted(self) -> None:
        """Refuse code that this user has neither named nor trusted."""
        if self._digest not in _trusted_in_this_process and not cache_path("trusted", self._digest).exists():
            raise UserError(
                f"This model is built by code, {self.name}, that you have not run here, so it was not run. "
                "Read it with `ams trust RUN --show`, and allow it with `ams trust RUN`; in Python, trust_code=True."
            )

    def build(self, classes: int) -> nn.Module:
        """Run the code, if it is trusted, and call its function."""
        self.check_trusted()
        function_name = self.name.rpartition(":")[2]
        with _on_the_path(self.folder), _reported(self.name):
            module = self._import()
            if not callable(getattr(module, function_name, None)):
                raise unknown(
                    f"function in {self.name}", function_name, (each for each in vars(module) if each[0] != "_")
                )
            model = call_builder(getattr(module, function_name), classes)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.name} must return a torch.nn.Module, not a {type(model).__name__}.")
        return model

    def content(self) -> str:
        """The digest of the file that defines the function. For a module in a package, this imports it."""
        if self.source is not None:
            return digest(self.source)
        self.check_trusted()
        with _on_the_path(self.folder), _reported(self.name):
            return file_digest(Path(inspect.getfile(self._import())))

    @property
    def _digest(self) -> str:
        return digest([self.name, self.folder, self.source])

    def _import(self) -> ModuleType:
        place = self.name.rpartition(":")[0]
        if self.source is None:
            return importlib.import_module(place)
        module_name = f"ams_user_code_{self._digest}"
        if module_name not in sys.modules:
            module = ModuleType(module_name)
            module.__file__ = place
            sys.modules[module_name] = module  # dataclasses and pickle look it up there
            try:
                exec(compile(self.source, place, "exec"), vars(module))
            except BaseException:
                del sys.modules[module_name]
                raise
        return sys.modules[module_name]


@contextmanager
def _on_the_path(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


@contextmanager
def _reported(name: str) -> Iterator[None]:
    """A fault in the user's code, as one line that says where it is."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name.rpartition(":")[0]
        ]
        line = f" on line {frames[-1].lineno}" if frames else ""
        raise UserError(f"{name} failed{line}. {first_line(error)}") from error
