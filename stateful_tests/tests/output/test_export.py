"""An exported script fails where the fault is, passes where it is not, and needs no kvcheck."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from command_line import ENVIRONMENT, ROOT
from kvcheck.drivers.sequence import RandomSequence
from kvcheck.layers.trace_format import TraceFile
from kvcheck.lockstep.choices import SeededChoices
from kvcheck.model.configuration import Selection
from kvcheck.model.trace import Trace
from kvcheck.output.export import export_script
from kvcheck.targets import load_target
from kvcheck.targets.loaded import LoadedTarget

TRACES = ROOT / "stateful_tests/traces"
HEADER = "kvcheck-trace 1\nvariant hybrid\npage-size 1\npages 4\nswa-pages 4\n"
# In place of an installed SGLang. The script itself runs on plain CPU tensors, with no watch.
WITH_SGLANG = """
import runpy, sys
from kvcheck.targets.loading.release import load_release
from kvcheck.targets.sglang import PROJECT as SGLANG
load_release(SGLANG, sys.argv[1])
for script in sys.argv[2:]:
    try:
        runpy.run_path(script)
    except SystemExit as stopped:
        print(stopped)
"""


def run_script(path):
    """What it ended with."""
    text = Path(path).read_text()
    assert "kvcheck" not in text
    try:
        exec(compile(text, path, "exec"), {})
    except SystemExit as stopped:
        return str(stopped)
    return "passed"


def test_any_legal_sequence_passes_on_kvpool(tmp_path):
    loaded, entropy = LoadedTarget(load_target("builtin", "cpu")), random.Random(0)
    properties = ["page.leaked", "peer.wrong", "alloc.layout", "argument.rewritten"]
    for configuration in (
        loaded.configurations(Selection("allocator", options=(("contracts", "off"),))) * 6
    ):
        sequence = RandomSequence(
            loaded, configuration, SeededChoices(entropy.getrandbits(32)), watched=False
        )
        for _ in range(entropy.randint(3, 25)):
            sequence.step()
        trace = Trace(sequence.lockstep.setup, tuple(sequence.lockstep.steps))
        file = TraceFile(trace, entropy.choice(properties), tuple(range(99)))
        (tmp_path / "s.py").write_text(export_script(Path(__file__), file, None))
        assert run_script(tmp_path / "s.py") == "passed", (tmp_path / "s.py").read_text()


@pytest.mark.parametrize(
    ("fault", "shows", "steps", "ending"),
    [
        ("LeaksPeers", "page.leaked", "alloc a+2; free_segments a[0:1]", "number of free SWA"),
        ("SortsItsArgument", "argument.rewritten", "alloc a+2; free a[1:2] a[0:1]", "slots passed"),
        ("MovesTheMapping", "mapping.replaced", "clear", "address and length"),
        ("RefusesAnExactFit", "refusal.needless", "alloc a+4", "refused"),
        (
            "ReusesItsResult",
            "result.rewritten",
            "alloc_extend a+99; alloc_extend b+1; alloc_extend c+1",
            "an earlier",
        ),
        ("ReusesItsResult", "result.rewritten", "alloc_extend a+1; alloc_extend b+1", "an earlier"),
        (
            "ReadsItsArgumentLate",
            "page.invalid",
            "alloc_full for+1; free_group_begin; free_full_segment for[0:1] indices=view; "
            "free_group_end",
            "free pages",
        ),
    ],
)
def test_a_script_shows_its_fault_and_no_other(command, fault, shows, steps, ending):
    for option, expected in ((fault, f"FAULT: {ending}"), ("Sound", "passed")):
        header = f"{HEADER}shows {shows}\noption fault=%{ord(option[0]):x}{option[1:]}\n"
        header = re.sub(r"(?<=[a-z0-9])[A-Z]", lambda match: f"%{ord(match[0]):x}", header)
        Path("t").write_text(header + steps.replace(";", "\n"))
        assert command("export t faulty_engines:build --out s.py") == (0, "")
        assert run_script("s.py").startswith(expected)


def test_a_wait_is_shown_in_the_last_call_alone_and_needs_a_gpu(command):
    steps = "shows sync.host_wait\noption fault=%46ilters\nalloc a+2\nfree_segment a[0:2]"
    Path("t").write_text(HEADER + steps)
    command("export t faulty_engines:build --out s.py")
    assert "without_waiting(pool.free_segment, a[0:2], start_pos=0)" in Path("s.py").read_text()
    hidden = {**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "s.py"], env=hidden, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "Showing a wait for the device needs a GPU.\n")


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("version", "endings"),
    [
        ("0.5.13", {"page-mates-stay-mapped": "FAULT: free SWA pages"}),
        ("1.0.1", {"page-mates-stay-mapped": "No fault", "refused-decode": "FAULT: full_avail"}),
    ],
)
def test_sglang_is_called_directly(command, version, endings):
    for name in endings:
        assert command("export", TRACES / f"{name}.trace", "sglang", "--out", name)[0] == 0
    done = subprocess.run(
        [sys.executable, "-c", WITH_SGLANG, f"sglang=={version}", *endings],
        env={**ENVIRONMENT, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, ending in zip(done.stdout.splitlines(), endings.values(), strict=True):
        assert line.startswith(ending)


def test_text_from_a_trace_stays_text(command):
    Path("t").write_text(f"{HEADER}option %27%29%0aimport%20x=%22%22%22%5c\nclear")
    status, script = command("export t faulty_engines:build")
    assert status == 0
    compile(script, "s.py", "exec")
    assert "\nimport x" not in script


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (HEADER + "clear", "", "give a TARGET"),
        (HEADER + "clear", "os;rm:x", "cannot export for 'os;rm:x'"),
        (HEADER + "clear", "builtin --out t", "would overwrite the trace"),
        (HEADER + "clear\nfree a[0:1]", "builtin", "t:7: there is no run a"),
        (HEADER + "shows refusal.launched\nclear", "sglang", "cannot observe refusal.launched"),
    ],
)
def test_what_cannot_be_exported_gets_the_cause(command, text, words, cause):
    Path("t").write_text(text)
    status, output = command(f"export t {words}")
    assert (status, Path("t").read_text()) == (2, text)
    assert cause in output
