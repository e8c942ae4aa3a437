"""Sets stored results against today's files. The report, the verdict, the rank and `export` see only what passes."""

from dataclasses import dataclass, field, replace

import numpy as np

from ams_adapters.datasets import Dataset
from ams_addon.contract.errors import UserError
from ams_addon.evaluation.result import fingerprints
from ams_addon.storage.digest import file_digest
from ams_addon.storage.provenance import Lineage
from ams_bench.output.progress import without_notices
from ams_bench.runs.folder import CHECKPOINTS, Run
from ams_bench.runs.lineage import lineage_of
from ams_bench.runs.results import Result, merged, stored_results
from ams_bench.runs.sources import DataSource, EvaluationSource


@dataclass
class CurrentResults:
    """What is known of a run's checkpoints today.

    Args:
        results: one for each checkpoint and setting, the most telling first.
        lineages: what each checkpoint has seen.
        remarks: what was left out, and why.
    """

    results: list[Result] = field(default_factory=list)
    lineages: dict[str, Lineage] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Images:
    sequence: str
    ids: np.ndarray


class TodaysFiles:
    """Reads each data set once, however many results rest on it. Make a new one for each command."""

    def __init__(self) -> None:
        self._datasets: dict[DataSource, Dataset] = {}
        self._images: dict[EvaluationSource, _Images | None] = {}

    def dataset(self, source: DataSource) -> Dataset:
        """The data set as it is today. It may lack the training images, if it has a test set."""
        if source not in self._datasets:
            unsplit = replace(source, test_fraction=0.0)
            if unsplit not in self._datasets:
                self._datasets[unsplit] = unsplit.load(test_only=True)
            self._datasets[source] = self._datasets[unsplit].with_test_split(source.test_fraction)
        return self._datasets[source]

    def results_of(self, run: Run) -> CurrentResults:
        """The run's results, less those of other weights and those on test images that have changed since."""
        current = CurrentResults()
        digests = self._check_weights(run, current)
        stored = [result for result in stored_results(run) if digests.get(result.checkpoint) == result.weights]
        checked = [self._checked(result, run, current.lineages[result.checkpoint]) for result in stored]
        kept = [result for result in checked if result is not None]
        if any(result.standing == "current" for result in kept):
            kept = [result for result in kept if result.standing != "unknown"]
        for result in merged(kept, run.config.threat):
            current.results.append(replace(result, caveats=caveats(current.lineages[result.checkpoint], run)))
        if len(kept) < len(stored):
            current.remarks.append(f"{len(stored) - len(kept)} result(s) are left out: their test images have changed.")
        return current

    def _check_weights(self, run: Run, current: CurrentResults) -> dict[str, str]:
        digests = {}
        lineage = None
        for checkpoint in CHECKPOINTS:
            path = run.weights_path(checkpoint)
            if not path.exists() and not (run.finished and checkpoint in run.checkpoints):
                continue
            try:
                weights = run.weights(checkpoint)
                lineage = weights.lineage or lineage or lineage_of(weights, run)  # working it out reads the data
                current.lineages[checkpoint] = lineage
                digests[checkpoint] = file_digest(path)
            except UserError as error:
                current.remarks.append(str(error))
        return digests

    def _checked(self, result: Result, run: Run, lineage: Lineage) -> Result | None:
        own_data = DataSource.of(run.config)
        record = run.record
        source = result.source or EvaluationSource(
            own_data, tuple(record.classes), record.network.channels, result.evaluation.images
        )
        if not source.data.is_at_hand:
            return self._checked_on_moved_data(result, source, own_data)
        today = self._test_images(source)
        if today is None or today.sequence != result.evaluation.sequence:
            return replace(result, standing="unknown") if result.source is None else None
        return replace(result, seen=count_seen(lineage, today.ids))

    def _checked_on_moved_data(self, result: Result, source: EvaluationSource, own_data: DataSource) -> Result:
        moved = replace(source, data=replace(source.data, path=own_data.path))
        today = self._test_images(moved) if moved.data.is_at_hand else None
        is_same = today is not None and today.sequence == result.evaluation.sequence
        return result if is_same else replace(result, standing="missing")

    def _test_images(self, source: EvaluationSource) -> _Images | None:
        """None if the files no longer hold such a test set."""
        if source not in self._images:
            try:
                with without_notices():
                    pool = source.select(self.dataset(source.data)).pool
                    self._images[source] = _Images(fingerprints(*pool.read())[1], pool.ids())
            except (UserError, OSError):
                self._images[source] = None
        return self._images[source]


def caveats(lineage: Lineage, run: Run | None) -> tuple[str, ...]:
    """Short notes that go with every figure of a model with this lineage."""
    raised = {
        "unfinished": run is not None and not run.finished,
        "selected on test": lineage.selected_on_test or (run is not None and run.config.select == "test"),
        "training images unknown": run is not None and not lineage.complete and not run.record.imported,
    }
    return tuple(text for text, applies in raised.items() if applies)


def count_seen(lineage: Lineage, ids: np.ndarray) -> int | None:
    """How many of these images the model was trained or selected on; None if it may be more than none."""
    count = int(lineage.has_seen(ids).sum())
    return count if count or lineage.complete else None
