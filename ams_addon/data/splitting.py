"""The one way in which images are held out or subsampled. No run's seed has a say in it."""

import logging

import numpy as np

from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.storage.provenance import Lineage, among

logger = logging.getLogger("ams")

MAX_HELD_OUT = 1024
_FEWEST_HELD_OUT = 10  # when an earlier run has used up the rest

# Each purpose draws its own rows.
HELD_OUT_KEY = 0
TRAINING_SUBSET_KEY = 1
TEST_SUBSET_KEY = 2


def stratified_rows(pool: Pool, count: int, key: int) -> np.ndarray:
    """At most `count` sorted row numbers with the pool's class proportions."""
    labels = pool.all_labels()
    by_class = np.lexsort((np.random.default_rng(key).random(len(labels)), labels))
    count = min(count, len(labels))
    evenly_spaced = ((np.arange(count) + 0.5) * len(labels) / max(count, 1)).astype(int)
    return np.sort(by_class[evenly_spaced])


def split_by_content(pool: Pool, fraction: float) -> tuple[Pool, Pool]:
    """The rest, and `fraction` of each class. Ids decide, so the split outlasts renaming, and copies stay together."""
    ids = pool.ids()
    labels = pool.all_labels()
    chosen = np.zeros(len(pool), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        lowest_first = rows[np.argsort(ids[rows, -1], kind="stable")]  # the last id is the same at any image size
        chosen[lowest_first[: round(fraction * len(rows))]] = True
    chosen = among(ids, ids[chosen])
    return pool.subset(np.flatnonzero(~chosen)), pool.subset(np.flatnonzero(chosen))


def held_out_rows(pool: Pool, earlier: Lineage | None = None) -> np.ndarray:
    """A stratified tenth of `pool`, at most 1,024 rows, none of which the `earlier` runs trained on."""
    if len(pool) < 10:
        raise UserError(f"{len(pool)} training images are too few: a tenth is held out, so at least 10 are needed.")
    wanted = min(len(pool) // 10, MAX_HELD_OUT)
    usual = stratified_rows(pool, wanted, HELD_OUT_KEY)
    if earlier is None:
        return usual
    trained = among(pool.ids(), earlier.trained)
    if not trained[usual].any():
        return usual

    # Holding out the same images again keeps them unseen for whatever run comes next.
    held_before = among(pool.ids(), earlier.held_out) & ~trained
    rows = np.empty(0, np.int64)
    for candidates in (np.flatnonzero(held_before), np.flatnonzero(~held_before & ~trained)):
        chosen = stratified_rows(pool.subset(candidates), wanted - len(rows), HELD_OUT_KEY)
        rows = np.union1d(rows, candidates[chosen])
    if len(rows) < min(wanted, _FEWEST_HELD_OUT):
        raise UserError(
            f"init was trained on {trained.sum():,} of these {len(pool):,} images, which leaves too few to choose the "
            "best checkpoint on. Add new images, or keep the last checkpoint: --set select=last"
        )
    if len(rows) < wanted:
        logger.warning("Only %d images are held out, not %d: init was trained on the others.", len(rows), wanted)
    return rows


def without_copies(pool: Pool, ids: np.ndarray, name: str) -> Pool:
    """`pool` less the images that have one of the held-out `ids`. `name` says what they are, for the notice."""
    copies = among(pool.ids(), ids)
    if not copies.any():
        return pool
    if copies.sum() > len(pool) / 2:
        raise UserError(
            f"{copies.sum():,} of the {len(pool):,} {name} images are copies of held-out ones. Remove the duplicates, "
            "or hold nothing out: --set select=last"
        )
    logger.warning("%d %s image(s) are copies of held-out ones, and are not trained on.", copies.sum(), name)
    return pool.subset(np.flatnonzero(~copies))
