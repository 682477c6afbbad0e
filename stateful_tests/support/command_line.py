"""Runs the kvcheck command as a user would, for the tests."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvcheck import cli
from warm_start import run_module

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "kvcheck"]
_FOLDERS = "oracle", "impl", "stateful_tests", "stateful_tests/support", "examples"
_SOURCES = [str(ROOT / folder) for folder in _FOLDERS]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [*_SOURCES, os.environ.get("PYTHONPATH")])),
}


def kvcheck_here(monkeypatch, capfd, *arguments):
    """In this process, where torch is loaded already. Gives the status and the output."""
    monkeypatch.setattr(sys, "argv", ["kvcheck", *map(str, arguments)])
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit) as stopped:
            cli.main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    return stopped.value.code, "".join(capfd.readouterr())


def kvcheck(folder, *arguments, cold=False, module="kvcheck"):
    """The finished process, with the JSON that it wrote as `.report`.

    `cold` starts a new interpreter, which is slower and has a hash seed of its own.
    """
    json_path = folder / "report.json"
    json_path.unlink(missing_ok=True)
    words = [*map(str, arguments), "--json", str(json_path)]
    where = {"cwd": folder, "env": ENVIRONMENT, "timeout": 900}
    if cold:
        done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, **where)
    else:
        done = run_module([module, *words], **where)
    done.report = json.loads(json_path.read_text()) if json_path.exists() else None
    return done


def output_of(script, *arguments):
    """The lines that a script in stateful_tests prints."""
    command = [sys.executable, ROOT / "stateful_tests" / script, *arguments]
    return subprocess.check_output(command, env=ENVIRONMENT, text=True).splitlines()
