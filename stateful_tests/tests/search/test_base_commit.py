"""`--base`: a run fails only for what the change has broken."""

import pytest

from checkout import Checkout
from command_line import kvcheck

pytestmark = pytest.mark.sglang

RELEASE = "sglang==0.5.13"
SEARCH = "--variant", "hybrid", "--page-size", 1, "-o", "need_sort=false", "--steps", 600
ALLOCATOR = "sglang/srt/mem_cache/allocator/swa.py"
FREE_SWA = "    def free_swa(self, free_index: torch.Tensor):\n"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, RELEASE).own("srt/mem_cache/allocator/swa.py")


def test_old_findings_pass_and_a_new_line_or_fault_fails(tmp_path, checkout):
    source = "# Every line moves.\n" + checkout.read_text() + "MOVED = True\n"
    checkout.write_text(source)
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *SEARCH, "--seed", 1)
    assert (done.returncode, done.report["findings"]) == (0, []), done.stdout + done.stderr
    assert {"sync", "corruption"} <= {old["category"] for old in done.report["also_in_base"]}

    added = "        free_index.sum().item()\n        free_index = free_index[:2]\n"
    checkout.write_text(source.replace(FREE_SWA, FREE_SWA + added))
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *SEARCH, "--seed", 1)
    assert done.returncode == 1
    merged = [each for new in done.report["findings"] for each in (new, *new["merged"])]
    found = {(new["category"], new["operation"]) for new in merged}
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


def test_a_wait_may_be_reworded_but_not_made_twice(tmp_path, checkout):
    source, search = checkout.read_text(), (*SEARCH, "--layer", "allocator", "--seed", 1)
    masked = "        swa_indices = swa_indices[swa_indices > 0]\n"
    assert source.count(masked) == 1
    split = "        live = swa_indices > 0\n        swa_indices = swa_indices[live]\n"
    checkout.write_text(source.replace(masked, split))
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *search)
    assert (done.returncode, done.report["changes"]["executed"]) == (0, 2), done.stdout
    assert not list(tmp_path.glob("kvcheck-out/*"))

    checkout.write_text(source.replace(masked, f"        for _ in range(2):\n    {masked}"))
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *search)
    [finding] = done.report["findings"]
    assert (finding["property"], finding["steps"]) == ("sync.host_wait", 2)
    assert "but fewer times in this step" in done.stdout


def test_one_added_wait_is_one_finding_in_however_many_methods(tmp_path, checkout):
    source = checkout.read_text()
    checkout.write_text(source.replace(FREE_SWA, FREE_SWA + "        free_index.sum().item()\n"))
    done = kvcheck(tmp_path, "run", ".", "--base", RELEASE, *SEARCH, "--page-size", 4, "--seed", 1)
    [finding] = done.report["findings"]
    assert {other["operation"] for other in finding["merged"]} - {finding["operation"]}
    line = source[: source.index(FREE_SWA)].count("\n") + 2
    assert (finding["source"][0]["file"], finding["source"][0]["line"]) == (ALLOCATOR, line)
