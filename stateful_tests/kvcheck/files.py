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


def check_writable(path: Path) -> None:
    """Fail before the work instead of after it. Creates nothing."""
    if path.is_dir():
        raise CheckError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise CheckError(f"cannot write in {folder}: it is not a folder")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise CheckError(f"cannot write in {folder}: permission denied")
