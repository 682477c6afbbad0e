"""Finding an SGLang to check. pip only ever sees a folder of small wheels made here."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import venv
import zipfile
from functools import partial
from pathlib import Path

import pytest

from kvcheck.errors import CheckError
from kvcheck.targets.freetoken import PROJECT as FREETOKEN
from kvcheck.targets.loading import source
from kvcheck.targets.loading.project import Project
from kvcheck.targets.loading.source import UNKNOWN_VERSION, Source
from kvcheck.targets.sglang import PROJECT as SGLANG

locate = partial(source.locate, SGLANG)
IMPORTS = "from kvcheck.targets import sglang\nfrom kvcheck.targets.loading.source import locate\n"


@pytest.fixture(autouse=True)
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("KVCHECK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def index(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    (tmp_path / "index").mkdir()
    return tmp_path / "index"


def make_package(parent: Path) -> Path:
    (parent / "sglang/srt/mem_cache").mkdir(parents=True)
    (parent / "sglang/__init__.py").write_text("raise SystemExit('imported')\n")
    return parent / "sglang"


def make_wheel(
    folder: Path,
    version: str,
    tag: str = "py3-none-any",
    code: str = "",
    project: Project = SGLANG,
) -> Path:
    name = project.name
    wheel = folder / f"{name}-{version}-{tag}.whl"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}/__init__.py", "")
        archive.writestr(f"{name}/{project.marker_folder}/allocator.py", code)
        archive.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: absent\n",
        )
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    return wheel


def refusal(spec: object) -> str:
    with pytest.raises(CheckError) as raised:
        locate(str(spec))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("named", [".", "python", "python/sglang"])
def test_a_checkout_is_found_from_any_level(tmp_path: Path, named: str) -> None:
    package = make_package(tmp_path / "python")
    assert locate(str(tmp_path / named)) == Source(package.resolve(), UNKNOWN_VERSION)


def test_the_version_is_read_without_running_anything(tmp_path: Path) -> None:
    package = make_package(tmp_path)
    (package / "version.py").write_text('try:\n    1 / 0\nexcept:\n    __version__ = "0.0.0"\n')
    assert locate(str(package)).version == UNKNOWN_VERSION
    (package / "_version.py").write_text("__version__ = version = '2.1.dev3'\n")
    assert locate(str(package)).version == "2.1.dev3"


def test_the_installed_one_is_found_without_importing_it_or_torch(tmp_path: Path) -> None:
    package = make_package(tmp_path)
    script = (
        f"import sys; sys.path[:0] = {[str(tmp_path), *sys.path]!r}\n"
        f"{IMPORTS}"
        "print(locate(sglang.PROJECT, 'sglang').package, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == f"{package.resolve()} False"


def test_an_engine_that_is_not_installed_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "SGLang is not installed" in refusal("sglang")


def test_an_absent_pip_is_named(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    venv.create(tmp_path / "bare", with_pip=False, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    assert "needs pip" in refusal("sglang==1.0")


def test_a_rebuilt_wheel_is_unpacked_afresh(tmp_path: Path) -> None:
    wheel = make_wheel(tmp_path, "1.2", code="first = 1")
    first = locate(str(wheel))
    assert first.version == "1.2"
    assert "site-packages" in first.package.parts
    assert locate(str(wheel)) == first
    make_wheel(tmp_path, "1.2", code="second = 2")
    assert (locate(str(wheel)).package / "srt/mem_cache/allocator.py").read_text() == "second = 2"


def test_concurrent_processes_download_once(index: Path) -> None:
    wheel = make_wheel(index, "1.2")
    script = (
        f"import sys; sys.path[:0] = {sys.path!r}\n"
        f"{IMPORTS}"
        "print(locate(sglang.PROJECT, 'sglang==1.2').package)"
    )
    command = [sys.executable, "-c", script]
    children = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    outputs = [child.communicate() for child in children]
    wheel.unlink()
    assert {printed.strip() for printed, _ in outputs} == {str(locate("sglang==1.2").package)}
    [notice] = [notice for _, notice in outputs if notice]
    assert notice.startswith("kvcheck: downloading sglang==1.2\n")


def test_a_linux_wheel_serves_where_none_fits(index: Path) -> None:
    make_wheel(index, "1.2", tag="cp311-cp311-manylinux_2_44_x86_64")
    assert locate("sglang==1.2").version == "1.2"


def test_an_unknown_version_lists_the_known(index: Path) -> None:
    make_wheel(index, "1.2")
    assert refusal("sglang==9.9") == "pip finds no wheel of sglang==9.9; the newest it sees: 1.2"


def test_an_unreachable_index_is_not_an_unknown_version(monkeypatch: pytest.MonkeyPatch) -> None:
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}/")
        monkeypatch.setenv("PIP_RETRIES", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "cannot reach its index" in refusal("sglang==1.2")


@pytest.mark.parametrize("version", ["", "latest", "0.5.*", "1.0 --pre", "../1", "1.0\n"])
def test_a_malformed_version_never_reaches_pip(cache: Path, version: str) -> None:
    assert "is not an exact version" in refusal(f"sglang=={version}")
    assert not cache.exists()


def test_paths_that_are_not_sglang(tmp_path: Path) -> None:
    assert "a path that exists" in refusal(tmp_path / "absent")
    assert "is not SGLang" in refusal(tmp_path)
    (tmp_path / "notes.txt").touch()
    assert "neither a folder nor a wheel" in refusal(tmp_path / "notes.txt")
    zipfile.ZipFile(tmp_path / "other.whl", "w").close()
    assert "is not SGLang" in refusal(tmp_path / "other.whl")


def test_a_wheel_that_breaks_halfway_leaves_nothing(tmp_path: Path, cache: Path) -> None:
    wheel = make_wheel(tmp_path, "1.2", code="intact")
    wheel.write_bytes(wheel.read_bytes().replace(b"intact", b"broken"))
    assert "is a broken wheel" in refusal(wheel)
    assert not list(cache.rglob("*.py"))


def test_an_interrupt_leaves_nothing(
    tmp_path: Path, cache: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def interrupted(archive: zipfile.ZipFile, destination: Path, members: object) -> None:
        archive.extract("sglang/__init__.py", destination)
        raise KeyboardInterrupt

    wheel = make_wheel(tmp_path, "1.2")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "extractall", interrupted)
        with pytest.raises(KeyboardInterrupt):
            locate(str(wheel))
    assert not list(cache.rglob("*.py"))
    assert locate(str(wheel)).version == "1.2"


@pytest.mark.parametrize("project", [SGLANG, FREETOKEN], ids=lambda p: p.name)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
@pytest.mark.parametrize("during", ["download", "unpacking"])
def test_an_interrupted_fetch_leaves_no_half_filled_cache(
    index: Path, cache: Path, project: Project, stop: signal.Signals, during: str
) -> None:
    wheel = make_wheel(index, "1.2", code="whole", project=project)
    script = f"""
import shutil, signal, sys, zipfile
sys.path[:0] = {sys.path!r}
from kvcheck.targets import {project.name}
from kvcheck.targets.loading import source, wheels
signal.signal(signal.SIGINT, signal.default_int_handler)

def pip(release, folder, options):
    saved = shutil.copy({str(wheel)!r}, folder)
    if {during == "download"}:
        open(saved, "r+b").truncate(100)
        signal.raise_signal({stop.value})

def extract_one(archive, destination, members):
    archive.extract("{project.name}/__init__.py", destination)
    signal.raise_signal({stop.value})

wheels._run_pip, zipfile.ZipFile.extractall = pip, extract_one
source.locate({project.name}.PROJECT, "{project.name}==1.2")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -stop
    assert not list(cache.rglob("site-packages"))
    assert bool(list(cache.rglob("*.whl"))) == (stop == signal.SIGKILL)  # In a draft.
    if stop == signal.SIGKILL:
        package = source.locate(project, f"{project.name}==1.2").package
        assert (package / project.marker_folder / "allocator.py").read_text() == "whole"
    assert not list(cache.rglob("draft-*"))


def test_an_unusable_cache_says_how_to_move_it(tmp_path: Path, cache: Path) -> None:
    cache.touch()
    assert "KVCHECK_CACHE_DIR" in refusal(make_wheel(tmp_path, "1.2"))
