"""The one digest. Images, weights, files, settings and attacks are all known by it, never by a name.

Stored runs and results hold digests, so what these functions return for a given value must never change.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HEX_DIGITS = 16
_FILE_CHUNK_BYTES = 2**22
_VALUES_AT_ONCE = 2**22
_LEVEL_TOLERANCE = 1e-3


def full_digest(pieces: Iterable[Any]) -> bytes:
    """SHA-256 of the pieces in turn: the raw bytes of tensors, arrays and bytes, and anything else as JSON."""
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(_bytes_of(piece))
    return hashed.digest()


def digest_of_all(pieces: Iterable[Any]) -> str:
    """`digest` for pieces that come one at a time."""
    return full_digest(pieces).hex()[:_HEX_DIGITS]


def digest(*pieces: Any) -> str:
    """Sixteen hex digits that identify the pieces, as `full_digest` reads them."""
    return digest_of_all(pieces)


def file_digest(path: Path) -> str:
    """The digest of a file's bytes."""
    with path.open("rb") as file:
        return digest_of_all(iter(lambda: file.read(_FILE_CHUNK_BYTES), b""))


def state_digest(state: Any) -> str:
    """The digest of nested dicts and lists of tensors and plain values, with their keys, shapes and types."""
    return digest_of_all(_flattened(state))


def short_id(piece: Any) -> int:
    """The start of a piece's digest as a signed 64-bit number, for arrays of many."""
    return int.from_bytes(full_digest([piece])[:8], "little", signed=True)


def sample_ids(x: Tensor) -> np.ndarray:
    """An int64 digest of each sample, [samples]. An image has the same id as bytes and as floats in [0, 1]."""
    ids: list[int] = []
    for chunk in x.split(max(1, _VALUES_AT_ONCE // max(1, x[:1].numel()))):
        ids += map(short_id, _canonical_samples(chunk.cpu()))
    return np.array(ids, np.int64)


def _canonical_samples(x: Tensor) -> Iterable[np.ndarray]:
    if x.dtype == torch.uint8 or not len(x):
        return x.numpy()
    values = x.detach().float().flatten(1)
    levels = (255 * values).round().clamp(0, 255)
    on_grid = ((255 * values - levels).abs() <= _LEVEL_TOLERANCE).all(1)
    rows = zip(on_grid.tolist(), levels.byte().numpy(), values.numpy(), strict=True)
    return [as_bytes if exact else as_floats for exact, as_bytes, as_floats in rows]


def _bytes_of(piece: Any) -> Any:
    if isinstance(piece, Tensor):
        piece = piece.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    if isinstance(piece, np.ndarray):
        return np.ascontiguousarray(piece).reshape(-1).data
    if isinstance(piece, bytes):
        return piece
    return json.dumps(piece, sort_keys=True, default=str).encode()


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield [str(value.dtype), list(value.shape)]
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield [str(key)]
            yield from _flattened(value[key])
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _flattened(item)
    else:
        yield [value]
