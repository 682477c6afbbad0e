"""The manual says what the code does."""

import re
import subprocess
import sys

import pytest

from command_line import ENVIRONMENT, ROOT
from kvcheck.trace import parse_trace
from kvoracle.properties import PROPERTIES

PAGES = {path.name: path.read_text() for path in sorted((ROOT / "docs").glob("*.md"))}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)))
    done = subprocess.run([sys.executable, script], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_list_of_properties_is_the_oracles():
    rows = re.findall(r"^\| `([a-z._]+)` \| ([a-z]+) \| (.*) \|$", PAGES["properties.md"], re.M)
    assert rows == [(v.name, v.category, v.sentence) for v in PROPERTIES.values()]


def test_the_example_traces_parse():
    examples = re.findall(r"```\n(kvcheck-trace.*?)```", PAGES["command-line.md"], re.DOTALL)
    assert examples
    assert all(parse_trace(text).trace.steps for text in examples)
