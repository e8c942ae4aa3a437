"""Train, interrupt, edit, evaluate and report in any order, against one rule.

Each figure shown equals a fresh evaluation of today's files, or the command refuses. The fresh evaluation reads the
files with NumPy and `load_model`, and knows nothing of runs, records or caches.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ams_adapters.robustbench import evaluate
from ams_adapters.weights import load_model
from ams_addon.attacks.threat import parse_number
from ams_addon.data.splitting import TEST_SUBSET_KEY, stratified_rows
from ams_addon.training import Pool
from terminal import SMALL, digit_arrays, edit_npz, interrupted_after, read_csv, run_ams

pytestmark = pytest.mark.filterwarnings("ignore:Robust accuracy may be overstated")

ARRAYS = digit_arrays(300, 60)
RECIPES = {"a": "images-pgd", "b": "images-pgd-ams"}
RUNS = st.sampled_from(sorted(RECIPES))
CHECKPOINTS = st.sampled_from(["best", "final"])
ATTACKS = ("pgd1", "pgd5", "cw2")
TEST_SETS = {
    "whole": (ARRAYS["x_test"], ARRAYS["y_test"]),
    "fewer": (ARRAYS["x_test"][:40], ARRAYS["y_test"][:40]),
    "darker": (ARRAYS["x_test"] // 2, ARRAYS["y_test"]),
    "relabelled": (ARRAYS["x_test"], np.concatenate([ARRAYS["y_test"][:50], ARRAYS["y_test"][50:][::-1]])),
}


def fresh_evaluation(row, known={}):  # noqa: B006
    """The very same bytes are evaluated only once."""
    files = (Path(name).read_bytes() for name in ("d.npz", f"{row['run']}/{row['checkpoint']}.safetensors"))
    key = (*map(hash, files), row["images"], row["threat"], *(bool(row.get(name)) for name in ATTACKS))
    if key not in known:
        known[key] = evaluate_files(row)
    return known[key]


def evaluate_files(row):
    with np.load("d.npz") as file:
        pool = Pool(torch.tensor(file["x_test"]), file["y_test"])
    data = pool.subset(stratified_rows(pool, int(row["images"]), TEST_SUBSET_KEY)).read()
    model = load_model(f"{row['run']}/{row['checkpoint']}.safetensors")
    attacks = [name for name in ATTACKS if row.get(name)]
    return evaluate(model, data, eps=parse_number(row["threat"].split()[1]), attacks=attacks)


def check_table():
    rows = [row for row in read_csv("t.csv") if row["checkpoint"] != "best - final"]
    for row in rows:
        fresh = fresh_evaluation(row)
        assert int(row["images"]) == fresh.images
        for column, share in (fresh.accuracy | {"worst case": fresh.worst_case}).items():
            assert row[column] in (f"{100 * share:.2f}", "" if column == "worst case" else None)
    return rows


class Project(RuleBasedStateMachine):
    """`began` holds what each run was first asked for, and `finished` the runs that have ended."""

    def __init__(self):
        super().__init__()
        self.home = Path.cwd()
        self.folder = tempfile.mkdtemp()
        os.chdir(self.folder)
        np.savez("d.npz", **ARRAYS)
        self.training_set = None
        self.began = {}
        self.finished = set()

    def teardown(self):
        os.chdir(self.home)
        shutil.rmtree(self.folder)

    @initialize(stop=st.sampled_from([3, 3, 1]))
    def start(self, stop):
        self.edit_training_set(0)
        self.train("a", 3, 0.05)
        self.train("b", stop, 0.05)
        self.evaluate(["a", "b"], ["pgd5"], "", "")

    @rule(name=RUNS, stop=st.integers(1, 3), eps=st.sampled_from([0.05, 0.05, 0.1]))
    def train(self, name, stop, eps):
        asked = (self.training_set, eps)
        is_same = self.began.setdefault(name, asked) == asked
        with interrupted_after(stop):
            printed = run_ams(f"train {RECIPES[name]} --data d.npz {SMALL} --set eps={eps} --out {name}", fails=None)
        assert is_same != ("holds another run" in printed), printed
        if is_same and stop == 3 and "error" not in printed:
            self.finished.add(name)

    @rule(name=RUNS)
    def start_anew(self, name):
        """In a new folder, into which the old results are copied."""
        shutil.move(name, "old")
        del self.began[name]
        self.finished.discard(name)
        self.train(name, 3, 0.05)
        if Path("old/evaluations").exists():
            shutil.copytree("old/evaluations", f"{name}/evaluations")
        shutil.rmtree("old")

    @rule(start=st.sampled_from([0, 100]))
    def edit_training_set(self, start):
        self.training_set = start
        edit_npz("d.npz", **{key: ARRAYS[key][start : start + 160] for key in ("x_train", "y_train")})

    @rule(kind=st.sampled_from(sorted(TEST_SETS)))
    def edit_test_set(self, kind):
        edit_npz("d.npz", x_test=TEST_SETS[kind][0], y_test=TEST_SETS[kind][1])

    @rule(name=RUNS)
    def edit_config(self, name):
        path = Path(name, "config.yaml")
        path.write_text(re.sub(r"(?m)^eps: .*", "eps: 0.01", path.read_text()))
        assert "holds another run" in run_ams(f"train {path} --out {name}", fails=True)

    @rule(name=RUNS, checkpoint=CHECKPOINTS, stranger=st.none() | st.tuples(RUNS, CHECKPOINTS))
    def replace_weights(self, name, checkpoint, stranger):
        path = Path(name, f"{checkpoint}.safetensors")
        source = stranger and Path(stranger[0], f"{stranger[1]}.safetensors")
        if source is None:
            path.unlink(missing_ok=True)
        elif source.exists() and source != path:
            shutil.copy(source, path)

    @rule(
        names=st.sampled_from([["a"], ["b"], ["a", "b"]]),
        attacks=st.lists(st.sampled_from(ATTACKS), max_size=2, unique=True),
        images=st.sampled_from(["", "", "--images 30"]),
        eps=st.sampled_from(["", "", "--eps 0", "--eps 0.1"]),
    )
    def evaluate(self, names, attacks, images, eps):
        printed = run_ams(
            f"eval {' '.join(names)} --attacks '{','.join(attacks)}' {images} {eps} --out t.csv", fails=None
        )
        if "error: " not in printed:
            assert check_table()

    @invariant()
    def the_report_shows_todays_figures_and_a_verdict_only_on_them(self):
        printed = run_ams("report a b --per-run --out t.csv")
        rows = check_table()
        for checkpoint, gain in re.findall(r"(best|final): robust (\S+)", printed):
            assert self.finished == {"a", "b"} and ("with AMS" not in printed or self.began["a"] == self.began["b"])
            pattern = r"(?:Worst case of [\w, ]+|Accuracy under (\w+)) at (Linf \S+) on (\d+) test"
            basis = re.search(f"{checkpoint.capitalize()}: {pattern}", printed) or re.search(pattern, printed)
            attack, *setting = basis.groups()
            shown = [row for row in rows if [row["checkpoint"], row["threat"], row["images"]] == [checkpoint, *setting]]
            first, second = (float(row[attack or "worst case"]) for row in shown)
            assert float(gain) == pytest.approx(second - first, abs=0.011)


TestProject = Project.TestCase
TestProject.settings = settings(
    max_examples=int(os.environ.get("AMS_TEST_HISTORIES", "6")),
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
)
