"""Data sets: the published ones, `.npz` files, and folders of images."""

from ams_bench.data.dataset import Dataset
from ams_bench.data.loading import load_dataset

__all__ = ["Dataset", "load_dataset"]
