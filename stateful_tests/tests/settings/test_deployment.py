"""`--model` and `--flags` choose one deployment."""

import json
from pathlib import Path

import pytest

from command_line import ROOT, kvcheck
from kvcheck.errors import CheckError
from kvcheck.model.deployment import Flags, read_model

MODELS = ROOT / "stateful_tests/support/models"
LLAMA = {"model_type": "llama", "num_hidden_layers": 4}


def model_of(tmp_path, config, encoding="utf-8"):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    return read_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "layers", "window"),
    [
        ("gpt-oss", {"sliding_attention": 12, "full_attention": 12}, 128),
        ("gemma-3", {"sliding_attention": 52, "full_attention": 10}, 1024),
        ("qwen3-next", {"linear_attention": 36, "full_attention": 12}, 0),
        (LLAMA, {"full_attention": 4}, 0),
        (LLAMA | {"sliding_window": 4096}, {"sliding_attention": 4}, 4096),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": False}, {"full_attention": 4}, 0),
    ],
)
def test_a_models_layers(config, layers, window, tmp_path):
    is_named = isinstance(config, str)
    model = (
        read_model(MODELS / f"{config}.json")
        if is_named
        else model_of(tmp_path, config, "utf-8-sig")
    )
    assert (model.layers, model.window) == (layers, window)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"vocab": 1}, "it has no 'num_hidden_layers'"),
        ([], "cannot read the model"),
        (LLAMA | {"layer_types": ["sliding_attention"]}, "it has no 'sliding_window'"),
        (LLAMA | {"layer_types": ["other"]}, "'other' is not a valid"),
        (LLAMA | {"hybrid_override_pattern": "M*"}, "list its layers in layer_types"),
        (LLAMA | {"sliding_window": 10**6}, "its window must be 2 to"),
    ],
)
def test_a_model_that_is_not_understood_is_refused(config, cause, tmp_path):
    with pytest.raises(CheckError, match=cause):
        model_of(tmp_path, config)


def test_flags_are_read_as_they_are_pasted():
    flags = Flags(
        "vllm serve a/b \\\r\n -tp 2 --block_size=32 --no-x --y --n 8K --t.k 1 --m -1 # so"
    )
    assert (flags.count("block_size", 1), flags.count("n", 1), flags.count("m", 1)) == (
        32,
        8192,
        -1,
    )
    assert (flags.is_on("x", True), flags.is_on("y"), flags.table("t")) == (False, True, {"k": "1"})
    assert flags.left_over(()) == ["--tp"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--blok-size 4", "did you mean --block-size"),
        ("--block-size big", "must be a whole number"),
        ("--config a.yaml", "give that file's settings as flags"),
        ("'", "No closing quotation"),
    ],
)
def test_bad_flags_get_the_cause(text, cause):
    with pytest.raises(CheckError, match=cause):
        (flags := Flags(text)).count("block_size", 1), flags.left_over(())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--flags=--x", "--flags needs --model"),
        ("--model m --page-size 4", "decide --page-size"),
        ("--model m --layer cache", "at the scheduler layer"),
        ("--model m", "--model is for SGLang and vLLM"),
    ],
)
def test_bad_usage(command, words, cause):
    Path("m").write_text(json.dumps(LLAMA))
    status, output = command(f"run {words}")
    assert (status, cause in output) == (2, True), output


def deployed(folder, target, model, flags):
    more = "--flags", flags, "--steps", 1200, "--seed", 1
    return kvcheck(folder, "run", target, "--model", MODELS / f"{model}.json", *more)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("model", "flags", "due"),
    [
        (
            "gemma-3",
            "--port 1",
            "16, overlap, window 1024, max_num_batched_tokens=8192, window_layers=6",
        ),
        (
            "qwen3-next",
            "--no-async-scheduling",
            "16, mamba, max_num_batched_tokens=8192, mamba_layers=3",
        ),
    ],
)
def test_vllm(model, flags, due, tmp_path):
    done = deployed(tmp_path, "vllm==0.36.0", model, flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.report["target_details"]["deployment"].endswith(due)
    situations = done.report["situations"]
    assert situations["retracted request runs again"]
    assert situations["prompt in several chunks"]


@pytest.mark.sglang
def test_sglang(tmp_path):
    flags = "--tp 2 --page-size 64 --schedule-policy lpm --disable-overlap-schedule"
    details = deployed(tmp_path, "sglang==1.0.1", "gpt-oss", flags).report["target_details"]
    due = "hybrid, page size 64, window 127, cache=unified, schedule_policy=lpm"
    assert (details["deployment"], details["flags_ignored"]) == (due, ["--tp"])
    flags = "--enable-hierarchical-cache --hicache-storage-backend file"
    details = deployed(tmp_path, "sglang==1.0.1", "qwen3-next", flags).report["target_details"]
    assert details["deployment"].endswith(
        "host, overlap, mamba, cache=unified, hicache_storage=true"
    )
    done = deployed(tmp_path, "sglang==1.0.1", "gpt-oss", "--disaggregation-mode prefill")
    assert (done.returncode, "no --disaggregation-mode prefill" in done.stderr) == (2, True)
