"""Which of kvpool's files are mutated."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "impl" / "kvpool"
_TOO_SLOW = "without a GPU, Triton interprets it at about 60 steps a second"
LEFT_OUT = {
    "backends/fused.py": _TOO_SLOW,
    "backends/kernels.py": _TOO_SLOW,
    "sglang.py": "it can be imported only beside SGLang",
}


def mutated_files() -> list[str]:
    files = (str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))
    return sorted(file for file in files if file not in LEFT_OUT)
