"""What a report knows about each run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ams_adapters.robustbench import leaderboard
from ams_addon.evaluation.statistics import wilson_interval
from ams_addon.methods import AMSPart
from ams_addon.storage.digest import digest
from ams_addon.storage.provenance import Provenance
from ams_addon.training import LogLine
from ams_bench.runs.current import CurrentResults, TodaysFiles
from ams_bench.runs.folder import Run, runs_within
from ams_bench.runs.results import Result


@dataclass(eq=False)
class RunSummary:
    """A run, its log and today's results, under the name by which the report shows it."""

    name: str
    run: Run
    history: list[LogLine]
    current: CurrentResults

    @property
    def results(self) -> list[Result]:
        """One for each checkpoint and setting, the most telling first."""
        return self.current.results

    @property
    def leading_results(self) -> dict[str, Result]:
        """The most telling result of each checkpoint."""
        return dict(sorted({result.checkpoint: result for result in reversed(self.results)}.items()))

    @property
    def has_ams(self) -> bool:
        """Whether it asks for AMS with a weight above 0."""
        return bool((self.run.config.options(AMSPart.key) or {}).get("weight"))

    @property
    def method(self) -> str:
        """Such as "trades + awp + ams"."""
        if self.run.record.imported:
            return f"imported from {Path(self.run.record.imported).name}"
        config = self.run.config
        parts = [key for key in config.parts if key not in (*self._observers, AMSPart.key)]
        return " + ".join([config.method, *parts, *([AMSPart.key] if self.has_ams else [])])

    @cached_property
    def provenance(self) -> Provenance:
        """All that decided its outcome. Parts that only observe did not."""
        return self.run.provenance(without=self._observers)

    @cached_property
    def provenance_without_ams(self) -> Provenance:
        """What its baseline must share with it."""
        return self.run.provenance(without=[*self._observers, AMSPart.key])

    @cached_property
    def setting(self) -> str:
        """The digest that its repetitions with other seeds share. An imported model has no repetitions."""
        settings = {key: value for key, value in self.provenance.settings.items() if key != "seed"}
        used = {name: content for name, content in self.provenance.contents.items() if content is not None}
        from_the_seed = ("pseudo-labels", "class names")  # or implied by the images, and not in older records
        contents = {name: content for name, content in used.items() if name not in from_the_seed}
        return digest(settings, contents, self.run.record.imported and self.run.record.identity)

    def input_paths(self) -> dict[str, Path | None]:
        """Where its inputs other than the training set were, by their names in its record."""
        config = self.run.config
        return {"init weights": config.init, "generated images": config.generated.path if config.generated else None}

    def unknown_inputs(self) -> list[str]:
        """Those of them whose content its record does not hold."""
        return [name for name, path in self.input_paths().items() if path and name not in self.run.record.contents]

    def remarks(self) -> list[str]:
        """What a reader of its figures must know."""
        run = self.run
        lineages = self.current.lineages.values()
        raised = {
            "It did not train: its accuracy is at chance.": not self.results and self._validated_at_chance(),
            f"It is unfinished, at epoch {len(self.history)} of {run.config.epochs}.": not run.finished,
            "A checkpoint of it, or of its init, was selected on the test set, which flatters it.": any(
                lineage.selected_on_test for lineage in lineages
            ),
            "It overfitted its attack catastrophically.": any(line.get("collapsed") for line in self.history),
            "It collapsed, and went on from the epoch before with a longer attack.": any(
                line.get("collapses") for line in self.history
            ),
            "It has seen generated images.": any(lineage.generated for lineage in lineages),
            "Whether it was trained on any of the test images is unknown.": any(r.seen is None for r in self.results),
            f"The content of its {' and '.join(self.unknown_inputs())} is unknown.": self.unknown_inputs(),
            "It has no test results yet: run ams eval.": not self.results and not run.config.pretrains,
        }
        of_results = [remark for result in self.results for remark in result.remarks()]
        applying = [text for text, applies in raised.items() if applies]
        return list(dict.fromkeys([*run.record.deviations, *self.current.remarks, *applying, *of_results]))

    def standing(self) -> str | None:
        """Its place on a leaderboard, if it has a result that could stand there."""
        for result in sorted(self.results, key=lambda each: each.checkpoint):
            if self.run.finished and result.dataset and result.departure_from_protocol() is None:
                place, entries = leaderboard.rank(result.evaluation, result.dataset)
                board = f"{result.dataset} {result.evaluation.norm}"
                return f"The {result.checkpoint} checkpoint would rank {place} of {entries} on {board}."
        return None

    @property
    def _observers(self) -> list[str]:
        return [key for key, kind in self.run.config.parts.items() if kind.traits.observes_only]

    def _validated_at_chance(self) -> bool:
        record = self.run.record
        scores = [line.get("val_balanced_clean", line["val_clean"]) for line in self.history if "val_clean" in line]
        if not (scores and record.held_out):
            return False
        return wilson_interval(max(scores), len(record.held_out))[0] <= 1 / len(record.classes)


def summarise(folders: Iterable[Path]) -> list[RunSummary]:
    """A summary of each run in these folders."""
    files = TodaysFiles()
    summaries = [
        RunSummary(name, run, run.history, files.results_of(run)) for name, run in runs_within(folders).items()
    ]
    for summary in summaries:
        if summary.has_ams and summary.run.finished and not any(line["teachers"] for line in summary.history):
            results = [replace(result, caveats=(*result.caveats, "no teacher joined")) for result in summary.results]
            summary.current.results = results
    return summaries
