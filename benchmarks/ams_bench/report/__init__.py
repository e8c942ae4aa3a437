"""`ams report`: one self-contained page that says whether AMS helped."""

from ams_bench.report.page import write_report

__all__ = ["write_report"]
