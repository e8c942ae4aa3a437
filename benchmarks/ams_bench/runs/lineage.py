"""What a run's model has seen, through any chain of `init`."""

from pathlib import Path

import numpy as np

from ams_adapters.datasets import Dataset
from ams_adapters.datasets.images import ImageFiles
from ams_adapters.weights.ours import Weights, read_weights
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.data.splitting import TRAINING_SUBSET_KEY, stratified_rows
from ams_addon.storage.digest import digest
from ams_addon.storage.provenance import Lineage
from ams_bench.output.progress import without_notices
from ams_bench.recipes.schema import Config
from ams_bench.runs.folder import CHECKPOINTS, Run
from ams_bench.runs.sources import DataSource

UNKNOWN_PAST = Lineage(outside_data=True, complete=False)
_LONGEST_CHAIN = 20


def open_weights(path: Path) -> tuple[Weights | None, Run | None]:
    """A run's best checkpoint or a weights file, and the run that it belongs to. No weights if they are not ours."""
    if not path.exists():
        raise UserError(f"There is no run or weights file at {path}.")
    if path.is_dir():
        run = Run.open(path)
        return run.weights("best"), run
    weights = read_weights(path)
    run = Run(path.parent)
    if weights is not None and weights.classes is None and path.stem in CHECKPOINTS and run.exists:
        return run.weights(path.stem), run  # version 1 kept the classes in the run alone
    return weights, None


def open_our_weights(path: Path) -> tuple[Weights, Run | None]:
    """`open_weights`, for what takes no one else's file."""
    weights, run = open_weights(path)
    if weights is None:
        raise UserError(
            f"{path} does not say which network it is for. Make a run of it first, and name that: "
            f"ams import {path} --model NAME --normalise NAME --data DATA --out RUN"
        )
    return weights, run


def lineage_of(weights: Weights, run: Run | None, at_hand: Dataset | None = None) -> Lineage:
    """That of the weights. A version 1 run's is worked out from its data: `at_hand`, or wherever it had them."""
    if weights.lineage is not None:
        return weights.lineage
    return UNKNOWN_PAST if run is None else _version_1_lineage(run, at_hand, _LONGEST_CHAIN)


def declared_lineage(config: Config, fingerprint: str) -> Lineage:
    """What the settings alone say of one run."""
    outside_labels = config.objective.traits.needs_pseudo_labels and config.pseudo_labels.source != "simclr"
    return Lineage(
        datasets=(fingerprint,),
        selected_on_test=config.select == "test",
        generated=config.generated is not None,
        outside_data=config.pretrained or outside_labels,
    )


def training_subset(config: Config, pool: Pool) -> Pool:
    """Those of the images not held out that `train_images` and `label_fraction` keep."""
    wanted = round(min(config.train_images or len(pool), len(pool)) * config.label_fraction)
    return pool if wanted == len(pool) else pool.subset(stratified_rows(pool, max(wanted, 1), TRAINING_SUBSET_KEY))


def as_version_1_read_it(dataset: Dataset, run: Run) -> Dataset | None:
    """`dataset` with the classes of a version 1 run, if it is that run's training set.

    That version made a class of every number up to the highest label, and knew streamed images only by their names.
    """
    try:
        aligned = dataset.with_classes(run.record.classes) if dataset.classes else dataset
        pool = aligned.training_set()
    except UserError:
        return None
    fingerprints = [aligned.fingerprint]
    if isinstance(pool.images, ImageFiles):
        names = [Path(path).parts[-2:] for path in pool.images.paths]
        labels = [] if pool.labels is None else [pool.all_labels()]
        fingerprints.append(digest(digest([pool.images.size[::-1], names]).encode(), *labels))
    return aligned if run.record.fingerprint in fingerprints else None


def _version_1_lineage(run: Run, at_hand: Dataset | None, links_left: int) -> Lineage:
    config = run.config
    own = declared_lineage(config, run.record.fingerprint)
    dataset = (at_hand and as_version_1_read_it(at_hand, run)) or _own_data(run)
    if dataset is None:
        own = own.followed_by(Lineage(complete=False))
    else:
        pool = dataset.training_set()
        held_out = np.array(run.record.held_out, np.int64)
        trained = training_subset(config, pool.subset(np.setdiff1d(np.arange(len(pool)), held_out)))
        ids = Lineage(np.unique(trained.ids()), np.unique(pool.ids()[held_out]), complete=config.generated is None)
        own = own.followed_by(ids)
    if config.init is None:
        return own
    earlier = Run(config.init if config.init.is_dir() else config.init.parent)
    if not earlier.exists or earlier.record.version > 1 or not links_left:
        return UNKNOWN_PAST.followed_by(own)
    other_data = Lineage(outside_data=earlier.record.fingerprint != run.record.fingerprint)
    return _version_1_lineage(earlier, dataset, links_left - 1).followed_by(other_data).followed_by(own)


def _own_data(run: Run) -> Dataset | None:
    source = DataSource.of(run.config)
    try:
        with without_notices():
            return as_version_1_read_it(source.load(), run) if source.is_at_hand else None
    except (UserError, OSError):
        return None
