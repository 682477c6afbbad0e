"""`--base`: a run fails only for what the change has broken."""

import pytest

from checkout import Checkout
from command_line import kvcheck

pytestmark = pytest.mark.sglang

RELEASE = "sglang==0.5.13"
SEARCH = "--variant", "hybrid", "--page-size", 1, "-o", "need_sort=false", "--steps", 600
FREE_SWA = "    def free_swa(self, free_index: torch.Tensor):\n"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, RELEASE).own("srt/mem_cache/allocator/swa.py")


def test_old_findings_pass_and_a_new_line_or_fault_fails(tmp_path, checkout):
    source = "# Every line moves.\n" + checkout.read_text()
    checkout.write_text(source)
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *SEARCH, "--seed", 1)
    assert (done.returncode, done.report["findings"]) == (0, []), done.stdout + done.stderr
    assert {"sync", "corruption"} <= {old["category"] for old in done.report["also_in_base"]}

    added = "        free_index.sum().item()\n        free_index = free_index[:2]\n"
    checkout.write_text(source.replace(FREE_SWA, FREE_SWA + added))
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *SEARCH, "--seed", 1)
    assert done.returncode == 1
    found = {(new["category"], new["operation"]) for new in done.report["findings"]}
    assert {("sync", "free_swa"), ("corruption", "free_swa")} <= found
    waits = [line for line in done.stdout.splitlines() if " in free_swa  no wait" in line]
    assert {line.endswith("(not new)") for line in waits} == {True, False}


@pytest.mark.parametrize(
    ("target", "base", "complaint"),
    [
        (RELEASE, RELEASE, "is the same code as the target"),
        ("builtin", RELEASE, "--base is for SGLang, vLLM, FreeToken"),
        (RELEASE, "nowhere", "'nowhere' is not sglang"),
        (RELEASE, ".", ". is not SGLang"),
    ],
)
def test_a_base_that_could_excuse_anything_is_refused(command, target, base, complaint):
    status, output = command(f"run {target} --base {base}")
    assert status == 2
    assert complaint in output
