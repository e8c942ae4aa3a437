"""Tables as files."""

import csv
import errno
import io
import os

import pytest

from ams_bench.output.tables import Table


def test_text_stays_text_in_every_table_format():
    table = Table(["name", "gap"], [[name, -1.5] for name in ("=cmd|' /C calc'!A0", "@x", "a_b & \\input{x}\n50%")])
    assert [row[0][:2] for row in csv.reader(io.StringIO(table.csv()))][1:] == [
        "'=",
        "'@",
        "a_",
    ] and ",-1.50" in table.csv()
    assert r"| =cmd\|' /C calc'\!A0 | -1.50 |" in table.markdown()
    assert r"a\_b \& \textbackslash{}input\{x\} 50\% & -1.50 \\" in table.latex()


def test_a_failed_write_leaves_the_earlier_table_whole(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Table(["name"], [["old"]]).save(tmp_path / "t.csv")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match=r"t\.csv: No space left"):
        Table(["name"], [["new"]]).save(tmp_path / "t.csv")
    assert [path.read_text().split() for path in tmp_path.iterdir()] == [["name", "old"]]
