"""CUDA graphs, which replay recorded kernels without running Python. Each must prove itself before it is used."""

from ams_addon.runtime.graphs.function import GraphedFunction
from ams_addon.runtime.graphs.model import GraphedModel
from ams_addon.runtime.graphs.teachers import GraphedTeachers
from ams_addon.runtime.graphs.work import Work

__all__ = ["GraphedFunction", "GraphedModel", "GraphedTeachers", "Work"]
