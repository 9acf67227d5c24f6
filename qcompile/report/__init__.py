"""A run as one self-contained HTML page."""

from qcompile.report.page import write_report

__all__ = ["write_report"]
