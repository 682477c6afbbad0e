"""Where kvcheck keeps files, and how it writes them."""

import os
from pathlib import Path

from kvcheck.errors import CheckError


def cache_directory() -> Path:
    """The folder for what can be fetched or computed again. It may not exist yet."""
    if chosen := os.environ.get("KVCHECK_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvcheck"


def write_text(path: Path, text: str) -> None:
    """Write a file whole or not at all, so that an interrupt never leaves half of one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_text(text, encoding="utf-8")
            return
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CheckError(f"cannot write {path}: {error.strerror}") from error
