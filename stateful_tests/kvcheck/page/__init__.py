"""The HTML report: one self-contained page that steps through each finding's trace."""

from html import escape
from pathlib import Path

from kvcheck.display import format_findings
from kvcheck.files import write_text
from kvcheck.report import Report
from kvcheck.worker import Worker


def write_page(path: Path, report: Report, worker: Worker) -> None:
    text = escape(format_findings(report) or "No finding.")
    write_text(
        path, f'<!doctype html><meta charset="utf-8"><title>kvcheck</title><pre>{text}</pre>'
    )
