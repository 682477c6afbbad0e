"""A finding names the engine's calls behind it, even with no base."""

import pytest

import pull_requests_sglang
from checkout import Checkout
from command_line import kvcheck

SEARCH = "--variant", "hybrid", "--page-size", 4, "--feature", "none", "--seed", 1, "--steps", 1500


@pytest.mark.sglang
def test_a_cache_finding_names_who_last_had_the_page_or_the_lock(tmp_path):
    (tmp_path / "changed").mkdir()
    checkout = Checkout(tmp_path / "changed", "sglang==1.0.1")
    for change in pull_requests_sglang.BUGS["split-up-release"]:
        checkout.apply(change)
    options = "-o", "core=python", "-o", "kernels=stand-in"
    done = kvcheck(tmp_path, "run", "changed", "--layer", "cache", *SEARCH, *options)
    leak = next(each for each in done.report["findings"] if each["property"] == "lock.leaked")
    assert leak["source"][0]["file"].startswith("sglang/srt/mem_cache/")
    assert "The engine's calls behind it:" in done.stdout


def test_an_allocator_finding_names_the_method(tmp_path):
    target = "faulty_engines:build", "-o", "fault=LeaksPeers"
    done = kvcheck(tmp_path, "run", *target, "--layer", "allocator", *SEARCH[:4], *SEARCH[-4:])
    assert done.report["findings"][0]["source"][0]["function"] == "LeaksPeers.free_segments"
