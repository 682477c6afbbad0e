"""Changes to a checkout of SGLang that must not pass, and what the report says really ran."""

import subprocess
import sys

import pytest

from checkout import Checkout
from command_line import ENVIRONMENT, ROOT, kvcheck
from kvcheck.sync.versions import ASSIGNS_ON_DEVICE, INSTALLED
from kvcheck.targets.freetoken import PROJECT as FREETOKEN
from kvcheck.targets.loading.source import locate, torch_pin
from kvcheck.targets.sglang import PROJECT as SGLANG

pytestmark = pytest.mark.sglang

LATEST = "sglang==1.0.1"
ONE_CACHE = "--layer", "cache", "--variant", "hybrid", "--page-size", 2, "--seed", 1
UNIFIED = "srt/mem_cache/unified_radix_cache.py"
SWA_COMPONENT = "srt/mem_cache/unified_cache/components/swa.py"
KERNELS = "kernels/ops/memory/allocator.py"
OLD_MODULE = "srt/mem_cache/hi_mamba_radix_cache.py"
HEADER = "kvcheck-trace 1\nvariant hybrid\npage-size 2\npages 1\nswa-pages 1\n"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path, LATEST)


def found(done):
    return {(finding["property"], finding["operation"]) for finding in done.report["findings"]}


def test_a_cache_that_stops_matching_fails_against_the_base(checkout, tmp_path):
    old = "        return self._match_tree(params)\n\n    def _match_tree("
    checkout.edit(UNIFIED, old, old.replace("_match_tree(params)", "tree_core.empty_match_result"))
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, *ONE_CACHE, "--steps", 500)
    assert done.returncode == 1, done.stdout + done.stderr
    assert ("match.short", "match_prefix") in found(done)


def test_a_checkpoint_that_forgets_a_decode_servers_floor_fails(checkout, tmp_path):
    """SGLang's #30845, put back. Only preallocation gives a checkpoint a floor."""
    floor = "req.kv.get_evicted_seqlen(self.window_sub_pool)"
    rest = "\n        )\n\n        # A recurrent checkpoint"
    checkout.edit(SWA_COMPONENT, floor + rest, f"{floor} * is_finished{rest}")
    frees, passes = "self._free_out_of_window_slots(req, pre_len)", "insert_params.set_evicted"
    if_it_rises = f"before = {floor}; {frees}\n        if {floor} > before: {passes}"
    checkout.edit(SWA_COMPONENT, f"{frees}\n        {passes}", if_it_rises)
    done = kvcheck(tmp_path, "run", ".", "--base", LATEST, *ONE_CACHE, "--steps", 1000)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "preallocate" in (tmp_path / done.report["findings"][0]["trace"]).read_text()


def test_a_broken_fused_kernel_fails_and_an_old_modules_name_hides_nothing(checkout, tmp_path):
    checkout.edit(KERNELS, "out = last_loc + 1", "out = last_loc")
    checkout.own(OLD_MODULE).touch()
    done = kvcheck(tmp_path, "run", ".", *ONE_CACHE, "--steps", 1500)
    assert done.returncode == 1, done.stdout + done.stderr
    corruptions = [f for f in done.report["findings"] if f["category"] == "corruption"]
    assert {(f["operation"], f["options"]["kernels"]) for f in corruptions} == {
        ("prepare_for_decode", "interpreted")
    }
    assert "alloc_decode_kernel" in done.report["target_details"]["kernels"]


def test_a_stand_in_is_never_listed_as_a_kernel_that_ran(tmp_path):
    done = kvcheck(tmp_path, "run", LATEST, *ONE_CACHE, "-o", "kernels=stand-in", "--steps", 300)
    details = done.report["target_details"]
    assert (details["kernels"], "alloc_extend_kernel" in details["stand_ins"]) == ([], True)
    assert "really ran" not in done.stdout
    lacking = {entry["operation"]: entry["lacked_by"] for entry in done.report["not_checked"]}
    assert lacking["preallocate"] == "adapter"
    assert "as the target lacks" not in done.stdout


def test_a_layer_that_the_base_has_and_the_target_lacks_is_not_a_pass(tmp_path):
    shape = "--variant", "hybrid", "--page-size", 2, "--steps", 50
    done = kvcheck(tmp_path, "run", "sglang==0.5.13", "--base", LATEST, *shape)
    assert done.returncode == 2
    assert "the cache layer's hybrid variant can be checked in --base" in done.stderr


def test_both_cores_are_searched_and_a_trace_names_its_own(checkout, tmp_path):
    old = (
        "        if self.disable:\n            return self.tree_core.empty_match_result\n        r"
    )
    checkout.edit(UNIFIED, old, f"        torch.ones(1, device='cuda').item()\n{old}")
    done = kvcheck(tmp_path, "run", ".", *ONE_CACHE, "-o", "cache=unified", "--steps", 200)
    cores = {part["options"]["core"] for part in done.report["configurations"] if part["steps"]}
    if (2, 13) <= INSTALLED.release < (2, 16):  # Its Rust core works with no other torch.
        assert cores == {"python", "rust"}
    assert ("Not checked: the Rust tree core" in done.stdout) == (cores == {"python"})
    assert "\noption core=" in (tmp_path / done.report["findings"][0]["trace"]).read_text()


def test_the_summary_says_that_a_checkout_has_no_built_rust_core(checkout, tmp_path):
    built = (locate(SGLANG, LATEST).package / "srt/mem_cache/rust_tree_core").glob("*.so")
    checkout.own(f"srt/mem_cache/rust_tree_core/{next(built).name}").unlink()
    done = kvcheck(tmp_path, "run", ".", *ONE_CACHE, "--steps", 200)
    assert "Not checked: the Rust tree core, as it is not built" in done.stdout
    assert done.report["target_details"]["core"] == ["python"]
    assert kvcheck(tmp_path, "run", ".", *ONE_CACHE, "-o", "core=rust").returncode == 2


@pytest.mark.parametrize("kernels", ["stand-in", "interpreted"])
@pytest.mark.parametrize(
    "release", ["0.5.13", *(pytest.param(r, marks=pytest.mark.slow) for r in ("0.5.19", "0.5.20"))]
)
def test_a_read_of_an_empty_free_list_is_reported(release, kernels, tmp_path):
    (tmp_path / "t").write_text(f"{HEADER}alloc_extend a+2\nalloc_decode a")
    done = kvcheck(tmp_path, "replay", "t", f"sglang=={release}", "-o", f"kernels={kernels}")
    crash = done.report["findings"][0]
    assert (done.returncode, crash["property"]) == (1, "crash.out_of_bounds")
    assert crash["differences"][0]["actual"] == "alloc_decode_kernel reads outside free_page_ptr"
    assert " in alloc_decode" in crash["differences"][0]["subject"]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "status"), [("0.5.13", -11), ("0.5.21", -11), ("0.5.22", 0)])
def test_that_read_is_confirmed_by_calling_sglang_directly(release, status):
    script = ROOT / "stateful_tests/direct/empty_free_list.py"
    done = subprocess.run([sys.executable, script, f"sglang=={release}"], env=ENVIRONMENT)
    assert done.returncode == status


def test_a_wait_that_depends_on_the_pinned_torch_says_so(tmp_path):
    checkout = Checkout(tmp_path, "sglang==0.5.13")
    # On the other side of the change from the installed one.
    pin = "2.15.0" if INSTALLED < ASSIGNS_ON_DEVICE else "2.11.0"
    project = f'[project]\nname = "sglang"\ndependencies = ["torchvision", "torch=={pin}"]'
    checkout.own("../pyproject.toml").write_text(project)
    (tmp_path / "t").write_text(f"{HEADER}alloc_extend a+2\nfree_swa a[0:2]")
    (finding,) = kvcheck(tmp_path, "replay", "t", ".").report["findings"]
    note = f"only before torch 2.15: the target pins torch=={pin}, and {INSTALLED} is installed"
    assert {"index", f"index_put, {note}"} <= {row["actual"] for row in finding["differences"]}


@pytest.mark.parametrize(
    ("project", "release", "pin"),
    [(SGLANG, LATEST, "==2.15.0"), (FREETOKEN, "freetoken==0.2.1", ">=2.14,<2.15")],
)
def test_a_releases_pin_is_read_from_its_wheel(project, release, pin):
    assert torch_pin(project, locate(project, release).package) == pin
