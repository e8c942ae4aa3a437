import csv
import html.parser
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from ams_adapters.weights import load_model
from ams_bench import leaderboard
from ams_bench.evaluating import Protocol, evaluate_run
from ams_bench.export import export
from ams_bench.report import write_report
from ams_bench.report.verdict import paired_difference
from ams_bench.results import stored_results
from ams_bench.runs import Run
from ams_bench.tables import Table
from ams_bench.training import train
from support import digits, quick_config

HOSTILE = "=1+1 <img src=x onerror=\"document.title='hacked'\"> $_a^&|%"


@pytest.fixture(scope="module")
def runs(digits_file, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("runs"), {}
    for name, recipe, more in (
        (HOSTILE, "pgd", []),
        ("ams", "pgd-ams", ["forgetting={stages: 3, size: 60}"]),
        ("base-1", "pgd", ["seed=1"]),
        ("ams-1", "pgd-ams", ["seed=1"]),
        ("stuck", "pgd", ["optimizer.lr=0", "epochs=1"]),
        ("stuck-ams", "pgd-ams", ["optimizer.lr=0", "epochs=1", "ams.weight=1e-9"]),
    ):
        made[name] = train(
            quick_config(f"cifar10-{recipe}", digits_file, "epochs=6", "batch_size=20", "augment=none", *more),
            folder / name,
        )
        evaluate_run(made[name], Protocol(["pgd20"], curves=name == "ams"))
    return made


def report(runs, names, out):
    return write_report([runs[name].folder for name in names], out)


def test_one_seed_speaks_of_checkpoints_and_several_of_the_method(runs, tmp_path):
    table, (verdict,) = report(runs, [HOSTILE, "ams", "base-1"], tmp_path / "a.csv")
    assert "checkpoint with AMS" in verdict.sentence and "not the method" in verdict.basis
    worst = {(row[0], row[1]): row[table.header.index("worst case")] for row in table.rows}
    assert verdict.rows[0][1].mean == pytest.approx(worst["ams", "best"] - worst[HOSTILE, "best"])
    assert worst["ams", "best - final"] == pytest.approx(worst["ams", "best"] - worst["ams", "final"])
    (verdict,) = report(runs, [HOSTILE, "ams", "base-1", "ams-1"], tmp_path / "a.md")[1]
    assert verdict.sentence.startswith("Over 2 seeds")
    assert report(runs, ["ams", "base-1"], tmp_path / "a.tex")[1] == []


def test_a_run_at_chance_did_not_train(runs, tmp_path):
    table, (verdict,) = report(runs, ["stuck", "stuck-ams"], tmp_path / "a.html")
    assert "did not train" in verdict.sentence and not verdict.rows and table.rows[0][-1] == "did not train"


def test_the_paired_interval_covers_the_truth_and_widens_to_the_spread_between_seeds():
    rng = np.random.default_rng(0)
    intervals = [paired_difference(rng.choice([-1, 0, 1], (1, 400), p=[0.03, 0.92, 0.05])) for _ in range(1000)]
    assert 0.93 < np.mean([each.low < 2 < each.high for each in intervals]) < 0.98
    changes = np.array([np.arange(1000) < count for count in (5, 50, 120)], float)
    expected = stats.ttest_1samp(100 * changes.mean(1), 0).confidence_interval()
    assert (paired_difference(changes).low, paired_difference(changes).high) == pytest.approx(tuple(expected))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.links, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_has_every_section(runs, tmp_path):
    report(runs, [HOSTILE, "ams"], tmp_path / "page.html")
    source = (tmp_path / "page.html").read_text()
    page = Page(source)
    assert HOSTILE in page.text and all(link.startswith("data:") for link in page.links) and "would rank" not in source
    for section in (
        "best - final",
        "Accuracy per class",
        "share of the weight",
        "Stronger attacks",
        "FAA",
        "t-SNE",
        "were broken",
    ):
        assert section in source


@pytest.mark.full
def test_the_page_in_a_real_browser(runs, tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    report(runs, [HOSTILE, "ams"], tmp_path / "page.html")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync"
    flags += " disable-background-networking disable-component-update"
    for flag in flags.split() + (["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((tmp_path / "page.html").as_uri())
        widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
        assert browser.title == "Did AMS help?" and len(widths) > 10 and all(widths)
        assert HOSTILE in browser.find_element("tag name", "body").text and not browser.get_log("browser")
        for width in (1200, 500):
            browser.set_window_size(width, 800)
            assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")


def test_text_stays_text_in_every_table_format():
    table = Table(["name", "gap"], [[name, -1.5] for name in ("=cmd|' /C calc'!A0", "@x", "a_b & \\input{x}\n50%")])
    assert [row[0][:2] for row in csv.reader(io.StringIO(table.csv()))][1:] == [
        "'=",
        "'@",
        "a_",
    ] and ",-1.50" in table.csv()
    assert r"| =cmd\|' /C calc'\!A0 | -1.50 |" in table.markdown()
    assert r"a\_b \& \textbackslash{}input\{x\} 50\% & -1.50 \\" in table.latex()


def test_later_attacks_join_earlier_ones_and_results_of_other_weights_are_dropped(runs, tmp_path):
    run = Run(shutil.copytree(runs["base-1"].folder, tmp_path / "copy"))
    evaluate_run(run, Protocol(["cw5"], ["best"]))
    assert [list(result.evaluation.attacks) for result in stored_results(run)] == [["pgd20", "cw5"], ["pgd20"]]
    shutil.copy(runs["ams"].weights("best"), run.weights("best"))
    assert [result.checkpoint for result in stored_results(run)] == ["final"]


@pytest.fixture
def as_if_standard(runs, tmp_path):
    """A copy of a run, and its result relabelled as a full standard evaluation."""
    run = Run(shutil.copytree(runs["ams"].folder, tmp_path / "copy"))
    result = next(each for each in stored_results(run) if each.checkpoint == "best")
    correct = {"clean": np.arange(10_000) < 8500, "autoattack": np.arange(10_000) < 7350}
    evaluation = replace(result.evaluation, eps=8 / 255, correct=correct, labels=[*range(10)] * 1000, findings=[])
    shutil.rmtree(run.folder / "evaluations")
    return run, replace(result, dataset="cifar10", evaluation=evaluation)


@pytest.mark.parametrize(
    ("dataset", "change", "message"),
    [
        (None, {}, "whole test set"),
        ("svhn", {}, "no Linf leaderboard"),
        ("cifar10", {"eps": 0.031}, "radius is 0.031"),
        (
            "cifar10",
            {"correct": dict.fromkeys(["clean", "fast", "autoattack-adapted"], np.ones(10_000, bool))},
            "AutoAttack was not run",
        ),
        ("cifar10", {"findings": ["Zero gradients."]}, "in doubt"),
    ],
)
def test_export_refuses_a_partial_or_non_standard_evaluation(as_if_standard, tmp_path, dataset, change, message):
    run, result = as_if_standard
    replace(result, dataset=dataset, evaluation=replace(result.evaluation, **change)).add_to(run)
    with pytest.raises(ValueError, match=message):
        export(run, tmp_path / "out", "Doe2027Stage", "best", {})
    assert not (tmp_path / "out").exists()


def test_a_comparable_result_is_ranked_and_exports_a_loader_that_needs_none_of_our_code(as_if_standard, tmp_path):
    run, result = as_if_standard
    result.add_to(run)
    assert leaderboard.rank(result.evaluation, "cifar10")[0] == 2  # between 73.71 and 73.10
    write_report([run.folder], tmp_path / "page.html")
    assert "would rank 2 of" in (text := (tmp_path / "page.html").read_text()) and "2025-03-31" in text
    info = json.loads(export(run, tmp_path / "out", "Doe2027Stage", "best", {"authors": "J. Doe"}).read_text())
    assert (info["eps"], info["clean_acc"], info["autoattack_acc"], info["additional_data"]) == (
        "8/255",
        "85.00",
        "73.50",
        False,
    )
    torch.save(digits(4)[0], tmp_path / "out" / "x.pt")
    code = "import sys; sys.modules.update(ams_addon=None, ams_adapters=None, ams_bench=None)"
    code += "; import torch, Doe2027Stage as m"
    subprocess.run(
        [sys.executable, "-c", code + "; torch.save(m.load_model()(torch.load('x.pt')), 'z.pt')"],
        cwd=tmp_path / "out",
        check=True,
    )
    assert torch.equal(torch.load(tmp_path / "out" / "z.pt"), load_model(run.weights("best"))(digits(4)[0]))
