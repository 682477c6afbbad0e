"""One deployment of an engine: a model's `config.json`, and the server's flags."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvcheck.errors import CheckError
from kvcheck.model.files import read_text
from kvcheck.model.trace import MAX_WINDOW


class LayerType(StrEnum):
    """By transformers' names."""

    FULL = "full_attention"
    WINDOW = "sliding_attention"
    CHUNKED = "chunked_attention"
    RECURRENT = "linear_attention"


_OTHER_NAMES = {"attention": LayerType.FULL} | dict.fromkeys(("mamba", "conv"), LayerType.RECURRENT)
# Where a file lists no layers, one in so many is full attention: the key that says how many, the
# model's default for it, and what the others are.
_PATTERNS = {
    "gemma2": ("sliding_window_pattern", 2, LayerType.WINDOW),
    "gpt_oss": ("sliding_window_pattern", 2, LayerType.WINDOW),
    "cohere2": ("sliding_window_pattern", 4, LayerType.WINDOW),
    "gemma3_text": ("sliding_window_pattern", 6, LayerType.WINDOW),
    "llama4_text": ("no_rope_layer_interval", 4, LayerType.CHUNKED),
    "qwen3_next": ("full_attention_interval", 4, LayerType.RECURRENT),
}
_SIGNS_OF_A_PATTERN = "mamba", "ssm", "hybrid", "linear_", "_pattern", "attn_layer"
_GEMMA_WINDOW = 4096  # Its files leave out what equals the default.


@dataclass(frozen=True)
class Model:
    architectures: list[str]
    text_config: dict[str, Any]  # With `layer_types` filled in, as transformers does.
    layers: Counter[LayerType]
    window: int  # Or its chunk. The query's own key counts. 0 if it has neither.


class Flags:
    """As typed, by their names with underscores. A flag with no value is "true"."""

    def __init__(self, text: str) -> None:
        try:
            words = shlex.split(text.replace("\r", "").replace("\\\n", " "), comments=True)
        except ValueError as error:
            raise CheckError(f"cannot read --flags: {error}") from error
        self._values: dict[str, str] = {}
        self._taken: set[str] = set()
        name = None  # Before the first flag stands the command, such as `vllm serve MODEL`.
        for word in words:
            if re.match("--?[a-zA-Z]", word):
                name, has_value, value = word.lstrip("-").partition("=")
                name, value = name.replace("-", "_"), value if has_value else "true"
                if name.startswith("no_"):
                    name, value = name[3:], "false"
                self._values[name] = value
            elif name is not None:
                self._values[name], name = word, None
        if "config" in self._values:
            raise CheckError("--flags names a --config file: give that file's settings as flags")

    def take(self, name: str, default: str = "") -> str:
        self._taken.add(name)
        return self._values.get(name, default)

    def is_on(self, name: str, default: bool = False) -> bool:
        return self.take(name, str(default)).lower() not in ("false", "0", "null", "none")

    def count(self, name: str, default: int) -> int:
        if not (
            number := re.fullmatch("(-?[0-9]{1,9})([kK]?)", text := self.take(name, str(default)))
        ):
            raise CheckError(f"{spelled(name)} must be a whole number, not {text!r}")
        return int(number[1]) * {"": 1, "k": 1000, "K": 1024}[number[2]]

    def table(self, name: str) -> Mapping[str, Any]:
        """Given as JSON, or key by key after a dot."""
        try:
            table = dict(json.loads(self.take(name, "{}")))
        except (TypeError, ValueError) as error:
            raise CheckError(f"{spelled(name)} must be a JSON object: {error}") from error
        dotted = [each for each in self._values if each.startswith(f"{name}.")]
        return table | {each.partition(".")[2]: self.take(each) for each in dotted}

    def left_over(self, known: Collection[str]) -> list[str]:
        """Call it last. A slip in a name that matters must not pass for a flag that does not."""
        left = [name for name in self._values if name not in self._taken]
        for name in (name for name in left if name not in known):
            for meant in get_close_matches(name, self._taken, 1, 0.85):
                raise CheckError(f"--flags has {spelled(name)}: did you mean {spelled(meant)}?")
        return list(map(spelled, left))


@dataclass(frozen=True)
class Deployment:
    model: Model
    flags: str


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_model(path: Path) -> Model:
    """`path` is the file, or its folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(read_text(path, "a model's config.json"))
        text = dict(config.get("text_config") or config)
        text["layer_types"] = layers = _layer_types(text)
        window = 0
        if LayerType.WINDOW in layers:
            is_gemma = str(text.get("model_type")).startswith("gemma")
            window = (
                text.get("sliding_window", _GEMMA_WINDOW) if is_gemma else text["sliding_window"]
            )
        elif LayerType.CHUNKED in layers:
            window = text["attention_chunk_size"]
        if type(window) is not int or window == 1 or not 0 <= window <= MAX_WINDOW:
            raise ValueError(f"its window must be 2 to {MAX_WINDOW:,} tokens, not {window!r}")
        return Model(list(config.get("architectures") or ()), text, Counter(layers), window)
    except KeyError as error:
        raise CheckError(f"{path} is not a model's config.json: it has no {error}") from error
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckError(f"cannot read the model in {path}: {error}") from error


def _layer_types(text: Mapping[str, Any]) -> list[LayerType]:
    if listed := text.get("layer_types") or text.get("layers_block_type"):
        return [_OTHER_NAMES.get(name) or LayerType(name) for name in listed]
    count = text.get("num_hidden_layers") or text.get("n_layer") or text["num_hidden_layers"]
    if pattern := _PATTERNS.get(text["model_type"]):
        key, default, other = pattern
        period = text.get(key, default)
        return [other if (index + 1) % period else LayerType.FULL for index in range(count)]
    for key in text:
        if text[key] and any(sign in key for sign in _SIGNS_OF_A_PATTERN):
            raise ValueError(f"it has {key}, so list its layers in layer_types")
    if not (text.get("sliding_window") and text.get("use_sliding_window", True)):
        return [LayerType.FULL] * count
    full = text.get("max_window_layers", 0)
    return [LayerType.FULL if index < full else LayerType.WINDOW for index in range(count)]
