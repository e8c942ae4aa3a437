"""Which runs are set against which: those that differ only in AMS, and any that the user names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ams_addon.contract.errors import UserError
from ams_addon.storage.digest import digest
from ams_bench.report.summary import RunSummary
from ams_bench.report.verdict import Pair, Verdict, judge_ams, judge_two_models


def verdicts(summaries: Sequence[RunSummary], against: Path | None = None) -> list[Verdict]:
    """One on AMS for each setting that has a baseline, and one for each run `against` the named one.

    Two runs that get neither are set against each other.
    """
    classifiers = [summary for summary in summaries if not summary.run.config.pretrains]
    if against is not None:
        baseline = next((each for each in classifiers if each.run.folder.resolve() == against.resolve()), None)
        if baseline is None:
            raise UserError(f"--against takes the run of one classifier, and {against} is not that.")
        others = [summary for summary in classifiers if summary is not baseline]
        return _ams_verdicts(others) + [_judge_pair(baseline, other) for other in others]
    on_ams = _ams_verdicts(classifiers)
    return [_judge_pair(*classifiers)] if len(summaries) == len(classifiers) == 2 and not on_ams else on_ams


def _judge_pair(*pair: RunSummary) -> Verdict:
    first, second = pair
    return judge_two_models((first, second), _all_differences(first, second))


def _ams_verdicts(summaries: Sequence[RunSummary]) -> list[Verdict]:
    summaries = [summary for summary in summaries if not summary.run.record.imported]
    baselines = defaultdict(list)
    for summary in sorted(summaries, key=lambda each: (not each.run.finished, not each.results)):
        if not summary.has_ams:
            baselines[digest(summary.provenance_without_ams.settings)].append(summary)

    pairs_by_setting: dict[str, dict[int, Pair]] = defaultdict(dict)
    mismatched = []
    for summary in filter(lambda each: each.has_ams, summaries):
        candidates = baselines[digest(summary.provenance_without_ams.settings)]
        baseline = next((each for each in candidates if not _other_inputs(each, summary)), None)
        if baseline is not None:
            pairs_by_setting[summary.setting].setdefault(summary.run.config.seed, (baseline, summary))
        elif candidates:
            reason = f"they differ in more than AMS ({'; '.join(_other_inputs(candidates[0], summary))})"
            mismatched.append(Verdict(f"{summary.name} against {candidates[0].name}", f"No verdict: {reason}."))
    return [judge_ams(list(pairs.values())) for pairs in pairs_by_setting.values()] + mismatched


def _other_inputs(first: RunSummary, second: RunSummary) -> list[str]:
    """Where a record does not hold an input's content, its path is all there is to go by."""
    changes = first.provenance_without_ams.differences(second.provenance_without_ams)
    for name in first.unknown_inputs() + second.unknown_inputs():
        paths = [each.input_paths()[name] for each in (first, second)]
        if paths[0] != paths[1]:
            changes[name] = f"other {name}"
    return list(changes.values())


def _all_differences(first: RunSummary, second: RunSummary) -> list[str]:
    networks = [each.run.record.network.name for each in (first, second)]
    if first.run.record.imported or second.run.record.imported:
        in_network = [f"the network is {networks[1]} against {networks[0]}"] if networks[0] != networks[1] else []
        return [*in_network, "how an imported model was trained is unknown"]
    before = first.provenance.settings
    after = second.provenance.settings
    changes = first.provenance.differences(second.provenance)
    return [
        f"{name} is {after[name]} against {before[name]}" if name in before else text for name, text in changes.items()
    ]
