"""Gathers what a run takes in, and says by digest what each input is."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ams_adapters.datasets import Dataset, load_generated
from ams_adapters.user_code import UserCode, is_user_code
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.data.splitting import held_out_rows, without_copies
from ams_addon.storage.digest import digest, file_digest, state_digest
from ams_addon.storage.provenance import Lineage, among
from ams_bench.recipes.assembly import TrainingInputs
from ams_bench.recipes.schema import Config
from ams_bench.runs.lineage import declared_lineage, lineage_of, open_our_weights, training_subset
from ams_bench.runs.record import RunRecord

logger = logging.getLogger("ams")

_MOST_GENERATED_IDS_KEPT = 100_000  # they go into the header of each weights file


@dataclass
class GatheredInputs:
    """A run's inputs, and what its record and its weights say of them.

    Args:
        inputs: for the trainer.
        held_out: the rows of the training set that are never trained or clustered on.
        contents: the digests of all but the training set.
        lineage: what the final model will have seen.
    """

    inputs: TrainingInputs
    held_out: np.ndarray
    contents: dict[str, str | None]
    lineage: Lineage


def gather_inputs(config: Config, dataset: Dataset, record: RunRecord | None = None) -> GatheredInputs:
    """Split the data, and open the run's other inputs. With the `record` of a begun run, the split is that run's."""
    everything = dataset.training_set()
    if everything.labels is None and not config.pretrains:
        raise UserError("These images have no labels, so they suit only pre-training (images-advcl).")
    init = None
    earlier = Lineage()
    if config.init is not None:
        init, init_run = open_our_weights(config.init)
        earlier = _inherited(lineage_of(init, init_run, dataset), dataset)

    held_out = np.empty(0, np.int64)
    if record is not None:
        held_out = np.array(record.held_out, np.int64)
    elif config.select != "last":
        held_out = held_out_rows(everything, earlier if config.select == "held-out" else None)
    held_out_ids = np.unique(everything.ids()[held_out])
    train = everything.subset(np.setdiff1d(np.arange(len(everything)), held_out))
    generated = _generated(config, dataset)
    contents = {
        "class names": digest(dataset.classes),
        "init weights": state_digest(init.state) if init else None,
        "generated images": digest(generated.digests("generated")) if generated else None,
        "code for the model": _model_code(config),
        "pseudo-label file": _pseudo_label_file(config),
        "test images to select on": _test_digest(dataset) if config.select == "test" else None,
    }
    if record is None or record.version > 1:  # an older run goes on with the images that it began with
        train = without_copies(train, held_out_ids, "training")
        generated = generated and without_copies(generated, held_out_ids, "generated")
    train = training_subset(config, train)

    seen = Lineage(trained=_trained_ids(train, generated, dataset), held_out=held_out_ids)
    own = replace(declared_lineage(config, dataset.fingerprint), selected_on_test=False)  # only the best checkpoint is
    lineage = earlier.followed_by(own).followed_by(seen)
    if dataset.test is not None and lineage.has_seen(dataset.test.ids()).any():
        count = lineage.has_seen(dataset.test.ids()).sum()
        logger.warning("%d of the %d test images are also among the training images.", count, len(dataset.test))
    inputs = TrainingInputs(
        train=replace(train, labels=None) if config.pretrains else train,
        classes=dataset.classes,
        validation=_validation(config, dataset, held_out),
        generated=generated,
        init=init,
    )
    return GatheredInputs(inputs, held_out, contents, lineage)


def _inherited(earlier: Lineage, dataset: Dataset) -> Lineage:
    """The lineage of `init`, marked if it has seen real images that are not in `dataset`."""
    if not earlier.complete:
        logger.warning("What init was trained on is not wholly known, so it may have seen held-out or test images.")
    same_sets = set(earlier.datasets) <= {dataset.fingerprint}
    outside = not same_sets and not np.isin(earlier.trained, dataset.training_set().ids()).all()
    return replace(earlier, outside_data=earlier.outside_data or outside)


def _validation(config: Config, dataset: Dataset, held_out: np.ndarray) -> Pool | None:
    if config.pretrains or config.select == "last":
        return None
    return dataset.test_set() if config.select == "test" else dataset.training_set().subset(held_out)


def _generated(config: Config, dataset: Dataset) -> Pool | None:
    if config.generated is None:
        return None
    if config.generated.path is None:
        raise UserError("This recipe mixes in generated images. Say where they are: --set generated.path=FILE")
    return load_generated(config.generated.path, dataset, config.generated.labels)


def _model_code(config: Config) -> str | None:
    is_named = config.init is None and config.model is not None and is_user_code(config.model)
    return UserCode.read(str(config.model)).trust().content() if is_named else None


def _pseudo_label_file(config: Config) -> str | None:
    file = config.pseudo_labels.file
    if file is None or not config.objective.traits.needs_pseudo_labels:
        return None
    if not file.is_file():
        raise UserError(f"pseudo_labels.source is 'simclr', 'timm/NAME' or a file, and there is no {file}.")
    return file_digest(file)


def _test_digest(dataset: Dataset) -> str:
    return digest(dataset.test_set().digests("test"))


def _trained_ids(train: Pool, generated: Pool | None, dataset: Dataset) -> np.ndarray:
    """Of a large generated set, only the ids that a real image has too."""
    ids = np.unique(train.ids())
    if generated is None:
        return ids
    more = generated.ids()
    if len(more) > _MOST_GENERATED_IDS_KEPT:
        real = np.concatenate([pool.ids().ravel() for pool in (dataset.train, dataset.test) if pool is not None])
        more = more[among(more, real)]
    return np.union1d(ids, more)
