"""The commands and their options. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Adversarial training with and without AMS, and whether it helped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str, Argument(help="A name from `ams recipes`, or a YAML file.")]
Out = Annotated[Path, Option(help="The folder to write to. The same command resumes there.")]
Data = Annotated[Path | None, Option(help="A data set's folder, a tree of class folders, or an .npz file.")]
Assignments = Annotated[list[str] | None, Option("--set", help="KEY=VALUE, such as epochs=10. Repeatable.")]
Attacks = Annotated[str, Option(help="Comma-separated: pgdN, cwN, autoattack, fast, transfer-pgdN, transfer-cwN.")]
Images = Annotated[int | None, Option(min=1, help="Use only this many test images.")]


def _words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",") if word.strip()]


def _with_data(assignments: list[str] | None, data: Path | None) -> list[str]:
    return [*(assignments or []), *([f"data={json.dumps(str(data), ensure_ascii=False)}"] if data else [])]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        print(f"{str(stop) or 'Stopped.'} The same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None


def _report(folders: Sequence[Path], out: Path, failures: dict[str, str] | None = None) -> None:
    from ams_addon.training import ranks
    from ams_bench.progress import say
    from ams_bench.report import write_report

    if ranks.rank() == 0:
        table, verdicts = write_report(folders, out, failures)
        say(table.plain() if table.rows else "No test results yet: run `ams eval`.")
        for verdict in verdicts:
            gains = "".join(f"\n  {name}: robust {robust}, clean {clean}" for name, robust, clean in verdict.rows)
            say(f"\n{verdict.title}: {verdict.sentence}{gains}\n  {verdict.basis}".rstrip())
        say(f"\nWrote {out}")


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Train with and without AMS on embedded digits, attack both, and report. Works offline."""
    from ams_bench.demo import run_demo

    with _resumable():
        _report(run_demo(out), out / "report.html")


@app.command()
def train(recipe: Recipe, out: Out, data: Data = None, assignments: Assignments = None) -> None:
    """Train a recipe. For several GPUs: torchrun --nproc-per-node N -m ams_bench train ..."""
    from ams_bench.recipes import resolve

    settings = resolve(recipe, _with_data(assignments, data))  # a typing slip is reported before torch loads

    from ams_bench import training
    from ams_bench.config import make_config

    with _resumable():
        training.train(make_config(settings), out)


@app.command("eval")
def evaluate(
    target: Annotated[Path, Argument(help="A run's folder, a weights file, or a RobustBench zoo name.")],
    attacks: Attacks = "pgd20,cw20,autoattack",
    images: Images = None,
    data: Data = None,
    checkpoint: Annotated[str, Option(help="For a run: best, final or both.")] = "best,final",
    norm: Annotated[str | None, Option(help="Linf or L2; by default the run's.")] = None,
    eps: Annotated[str | None, Option(help="The radius, such as 8/255; by default the run's.")] = None,
    surrogate: Annotated[Path | None, Option(help="A run or weights file to craft black-box attacks on.")] = None,
    curves: Annotated[bool, Option("--curves", help="Also measure accuracy against radius and steps.")] = False,
    corruptions: Annotated[Path | None, Option(help="Score on this CIFAR-C or ImageNet-C folder instead.")] = None,
    dataset: Annotated[str, Option(help="For a file or zoo name: its data set, or imagenet.")] = "cifar10",
    model: Annotated[str | None, Option(help="For someone else's file: its network.")] = None,
    normalise: Annotated[str | None, Option(help="For someone else's file: none, cifar10, imagenet, ...")] = None,
    preprocessing: Annotated[str, Option(help="For ImageNet: RobustBench's name for it.")] = "Res256Crop224",
    seed: Annotated[int, Option(min=0)] = 0,
    batch_size: Annotated[int | None, Option(min=1)] = None,
    out: Annotated[Path | None, Option(help="Also save the table, as .csv, .md or .tex.")] = None,
) -> None:
    """Measure clean and robust accuracy. An interrupted evaluation resumes."""
    from ams_bench.evaluating import Protocol
    from ams_bench.progress import say
    from ams_bench.scoring import Foreign, score, score_corruptions
    from ams_bench.tables import check_table_path

    check_table_path(out)
    checkpoints = _words(checkpoint.replace("both", "best,final"))
    protocol = Protocol(_words(attacks), checkpoints, images, norm, eps, data, surrogate, curves, seed, batch_size)
    foreign = Foreign(dataset, model, normalise, preprocessing)
    with _resumable():
        tables = (
            [score_corruptions(target, corruptions, protocol, foreign)]
            if corruptions
            else score(target, protocol, foreign)
        )
    say("\n\n".join(table.plain() for table in tables))
    if out:
        tables[0].save(out)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="Runs' folders.")],
    out: Annotated[Path, Option(help="An .html page, or the table alone as .csv, .md or .tex.")] = Path("report.html"),
) -> None:
    """Write one self-contained page with the verdict, tables and curves."""
    _report(runs, out)


@app.command()
def sweep(
    recipe: Recipe,
    grid: Annotated[list[str], Option(help="KEY=VALUE,VALUE. Models take wildcards: timm/resnet1*. Repeatable.")],
    out: Out,
    data: Data = None,
    assignments: Assignments = None,
    attacks: Attacks = "fast",
    images: Images = None,
    cluster: Annotated[str | None, Option(help="Submit the cells through submitit: slurm or local.")] = None,
    resource: Annotated[list[str] | None, Option(help="For submitit, such as slurm_partition=gpu. Repeatable.")] = None,
) -> None:
    """Train and evaluate every combination, and end in one report."""
    from ams_bench.evaluating import Protocol
    from ams_bench.sweep import plan, run_cells

    cells = plan(recipe, grid, _with_data(assignments, data), out.absolute(), Protocol(_words(attacks), images=images))
    with _resumable():
        failures = run_cells(cells, out, cluster, resource or [])
    _report([cell.folder for cell in cells if cell.folder.name not in failures], out / "report.html", failures)
    if failures:
        sys.exit(f"error: {len(failures)} of {len(cells)} cell(s) failed: {', '.join(failures)}")


@app.command()
def recipes(name: Annotated[str | None, Argument(help="Show this recipe's every setting.")] = None) -> None:
    """List the recipes, or show one as YAML that `ams train` accepts."""
    from ams_bench.recipes import catalogue, resolve

    if name is None:
        print("\n".join(catalogue()))
        return
    settings = resolve(name)

    import yaml

    from ams_bench.config import make_config

    print(yaml.safe_dump(make_config(settings).settings(), sort_keys=False), end="")


@app.command()
def reproduce(
    name: Annotated[str | None, Argument(help="Such as table3 or figureA2. Without it, lists them.")] = None,
    out: Out = Path("runs/reproduce"),
    data: Annotated[list[str] | None, Option(help="NAME=PATH, such as cifar10=c10.npz. Repeatable.")] = None,
    generated: Annotated[list[str] | None, Option(help="NAME=PATH of a data set's generated images.")] = None,
    assignments: Assignments = None,
    images: Images = None,
    fast: Annotated[bool, Option("--fast", help='Use the "fast" attack where the table has AutoAttack.')] = False,
    only: Annotated[str, Option(help="Run only the rows whose label holds this text.")] = "",
    estimate: Annotated[bool, Option("--estimate", help="State the cost, and stop.")] = False,
) -> None:
    """Run a table or figure of either paper, and print our figures beside the paper's."""
    from ams_bench.reproduce import Scale, listing, reproduce

    if name is None:
        print(listing().plain())
        return
    with _resumable():
        failures = reproduce(
            name, out, Scale(assignments or [], images, fast), data or [], generated or [], only, estimate
        )
    if failures:
        sys.exit(f"error: {failures} row(s) could not run; see above.")


@app.command()
def export(
    run: Path,
    name: Annotated[str, Option(help="<Author><Year><FirstWordOfTitle>, such as Doe2027Stage.")],
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("submission"),
    checkpoint: Annotated[str, Option(help="best or final.")] = "best",
    title: str = "",
    authors: str = "",
    venue: str = "Unpublished",
    link: str = "",
) -> None:
    """Write a RobustBench submission from a run with a full, standard evaluation."""
    from ams_bench import export as exporting
    from ams_bench.runs import Run

    citation = {"link": link, "name": title, "authors": authors, "venue": venue}
    print(f"Wrote {exporting.export(Run.open(run), out, name, checkpoint, citation)} and the package {out / name}")


@app.command()
def bench(
    suite: Annotated[str, Option(help="Comma-separated: step, art, teachers, attacks, methods, advcl.")] = (
        "step,art,teachers,attacks"
    ),
    model: str = "preactresnet18",
    batch_size: Annotated[int | None, Option(min=2, help="By default 128 on a GPU and 32 on a CPU.")] = None,
    image_size: Annotated[int, Option(min=8)] = 32,
    rounds: Annotated[int, Option(min=1, help="Timings of each contender, interleaved.")] = 5,
    run: Annotated[Path | None, Option(help="For `attacks`: a run to attack, instead of a model of digits.")] = None,
    images: Annotated[int | None, Option(min=1, help="For `attacks`: how many test images.")] = None,
    out: Annotated[Path | None, Option(help="Also save the table, as .csv, .md or .tex.")] = None,
) -> None:
    """Time this package beside its peers, on this machine."""
    from ams_bench.speed import Workload, run_suites
    from ams_bench.tables import check_table_path

    check_table_path(out)
    table = run_suites(_words(suite), Workload.on_this_machine(model, batch_size, image_size, rounds, run, images))
    print(table.plain())
    if out:
        table.save(out)


@app.command()
def doctor() -> None:
    """Show versions and devices, and find broken installs of our peers."""
    from ams_bench import doctor as checks

    for name, value in checks.describe():
        print(f"{name:32}{value}")
    for line in checks.advice():
        print(f"\nnote: {line}")
    faults = list(checks.faults())
    for fault, cure in faults:
        print(f"\nproblem: {fault}\n   cure: {cure}")
    if faults:
        raise typer.Exit(1)
    print("\nNo problems found.")
