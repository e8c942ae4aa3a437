import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("art_trades.py", "teachers=3"),
        ("lightning_module.py", "teachers=3"),
        ("timm_trainer.py", "'pgd5'"),
        *((f"torchattacks_loop.py {name}", "teachers=3") for name in ("PGD", "PGDL2", "TPGD")),
    ],
)
def test_the_example_runs(command, printed, monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert printed in capsys.readouterr().out
