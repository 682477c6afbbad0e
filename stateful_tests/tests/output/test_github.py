"""Annotations and the job summary keep a target's text as text."""

import json

from kvcheck.output import github

HOSTILE = "a,b:c%0A\n::error::x\n````\n<b>"
LINE = {"file": HOSTILE, "line": 7, "function": HOSTILE}
FINDING = {
    "property": "crash.exception",
    "message": "A legal call raised an exception.",
    "trace": HOSTILE,
    "source": [LINE],
    "differences": [{"subject": HOSTILE, "expected": "", "actual": HOSTILE}],
}
MISSED = [LINE | {"line": line, "why": "not reached"} for line in (8, 9)]
REPORT = {"steps": 5, "seed": 1, "findings": [FINDING], "error": None}
REPORT["changes"] = {"lines": 3, "executed": 1, "missed": MISSED}


def test_each_annotation_is_one_line_at_its_place():
    error, warning = "\n".join(github.annotations(REPORT)).splitlines()
    file = "file=a%2Cb%3Ac%250A%0A%3A%3Aerror%3A%3Ax%0A````%0A<b>"
    assert error.startswith(f"::error title=kvcheck%3A crash.exception,{file},line=7::A legal")
    assert warning.startswith(f"::warning title=kvcheck,{file},line=8,endLine=9::")


def test_the_summary_has_such_text_only_inside_a_longer_fence():
    outside = github.summary(REPORT).split("`````")[::2]
    assert "".join(outside).split() == [
        *("##", "kvcheck:", "1", "new", "5", "steps,", "seed", "1."),
        *("1", "of", "3", "changed", "lines", "ran."),
    ]


def test_a_run_that_did_not_check_is_not_called_clean():
    report = REPORT | {"findings": [], "not_exercised": {"cache": "it got no step"}}
    assert github.summary(report).startswith("## kvcheck: not checked")
    assert "the cache layer was not exercised" in list(github.annotations(report))[-1]


def test_another_file_is_an_error(command, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps([1]))
    status, output = command(f"annotate {tmp_path / 'other.json'}")
    assert (status, "is not the JSON report of a search" in output) == (2, True)
