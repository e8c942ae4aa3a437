import html.parser
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.evaluating.targets import evaluate_run
from ams_bench.report import curves, figures
from ams_bench.report.page import write_report
from ams_bench.training.job import train
from support import quick_config
from terminal import read_csv

HOSTILE = "=1+1 <img src=x onerror=\"document.title='hacked'\"> $_a^&|%"


pytestmark = pytest.mark.filterwarnings("ignore:No teacher will join")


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
        evaluate_run(made[name], EvaluationRequest(["pgd20"], curves=name == "ams"))
    return made


def report(runs, names, out):
    return write_report([runs[name].folder for name in names], out)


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
        "PGD-20 against clean",
        "<p>Final average accuracy ",
        "t-SNE",
        "were broken",
    ):
        assert section in source


def test_the_axis_of_time_has_plain_numbers():
    drawn = figures.side_by_side([figures.Panel("Robust", "seconds", {"a": [(40, 30), (6000, 35)]})], log_x=True)
    assert ">1,000<" in drawn and "mathdefault" not in drawn


def test_of_many_settings_the_most_robust_get_a_colour_and_seeds_share_one():
    def summary(setting, seed):
        line = {"epoch": 1, "loss": 1.0, "val_clean": 0.9, "val_pgd20": setting / 20}
        return SimpleNamespace(name=f"{setting}-{seed}", setting=setting, history=[line])

    legend = curves.training([summary(setting, seed) for setting in range(20) for seed in (0, 1)]).legend
    assert list(legend) == [*(f"{setting}-0, and 1 more seed(s)" for setting in range(19, 13, -1)), "28 more"]
    assert len(set(legend.values())) == 7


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


def test_one_seed_speaks_of_checkpoints_and_several_of_the_method(runs, tmp_path):
    written = write_report([runs[name].folder for name in (HOSTILE, "ams", "base-1")], tmp_path / "a.csv")
    (verdict,) = written.verdicts
    assert "The run with AMS is" in verdict.sentence and "not the method" in verdict.basis
    table = written.per_run
    worst = {(row[0], row[1]): row[table.header.index("worst case")] for row in table.rows}
    gain = 100 * verdict.rows["best"].comparison.difference
    assert gain == pytest.approx(worst["ams", "best"] - worst[HOSTILE, "best"])
    assert worst["ams", "best - final"] == pytest.approx(worst["ams", "best"] - worst["ams", "final"])
    (verdict,) = report(runs, [HOSTILE, "ams", "base-1", "ams-1"], tmp_path / "a.md").verdicts
    assert verdict.sentence.startswith("Over 2 seeds")


def test_seeds_share_a_row_with_their_mean_and_the_gain(runs, tmp_path):
    written = report(runs, [HOSTILE, "ams", "base-1", "ams-1"], tmp_path / "a.csv")
    each = {(row[0], row[1]): row[written.per_run.header.index("worst case")] for row in written.per_run.rows}
    without, with_ams = ([each[name, "final"] for name in names] for names in ([HOSTILE, "base-1"], ["ams", "ams-1"]))
    rows = {(row["ams.weight"], row["checkpoint"]): row for row in read_csv(tmp_path / "a.csv")}
    assert len(rows) == 4 and rows["0", "final"]["seeds"] == "2" and not rows["0", "final"]["gain from AMS"]
    assert rows["0.5", "final"]["worst case"] == f"{np.mean(with_ams):.2f} ± {np.std(with_ams, ddof=1):.2f}"
    assert float(rows["0.5", "final"]["gain from AMS"]) == pytest.approx(
        np.mean(with_ams) - np.mean(without), abs=0.006
    )


def test_the_table_over_seeds_has_the_held_out_figure_by_which_to_choose(runs, tmp_path):
    report(runs, ["ams", "ams-1"], tmp_path / "a.csv")
    logs = [[100 * line["val_pgd20"] for line in runs[name].history] for name in ("ams", "ams-1")]
    shown = {row["checkpoint"]: float(row["held-out pgd20"].split()[0]) for row in read_csv(tmp_path / "a.csv")}
    assert shown == pytest.approx({"best": np.max(logs, 1).mean(), "final": np.mean(logs, 0)[-1]}, abs=0.006)


def test_any_two_runs_get_a_verdict_that_says_what_else_differs(runs, tmp_path):
    (verdict,) = report(runs, ["base-1", "ams"], tmp_path / "a.tex").verdicts
    assert "“ams” is" in verdict.sentence and "AMS" not in verdict.sentence
    assert "seed is 0 against 1" in verdict.basis and "parts is ams against none" in verdict.basis
    folders = [runs[name].folder for name in ("ams", "ams-1")]
    against = write_report(folders, tmp_path / "b.md", against=runs["base-1"].folder).verdicts
    assert [verdict.title for verdict in against] == ["ams against base-1", "ams-1 against base-1"]


def test_a_run_at_chance_did_not_train(runs, tmp_path):
    written = report(runs, ["stuck", "stuck-ams"], tmp_path / "a.html")
    (verdict,) = written.verdicts
    assert "did not train" in verdict.sentence and not verdict.rows and written.table.rows[0][-1] == "did not train"
