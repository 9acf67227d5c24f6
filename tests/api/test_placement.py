import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qcompile import QCompileError
from qcompile.api.placement import placed_build
from qcompile.runtime.loader import digest

FIRST = {"model.py": b"first", "libmodel.so": b"\0first", "first.h": b"first"}
SECOND = {"model.py": b"second", "libmodel.so": b"\0second", "src/second.c": b"second"}


def place(files, folder="build"):
    with placed_build(Path(folder)) as draft:
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        listed = {name: digest(data) for name, data in files.items()}
        (draft / "manifest.json").write_text(json.dumps({"architecture": "arm", "files": listed}))


def contents(folder="build"):
    files = (p for p in Path(folder).rglob("*") if p.is_file() and p.name != "manifest.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_an_edited_file_is_neither_replaced_nor_removed():
    place(FIRST)
    for name in ("model.py", "first.h"):
        Path("build", name).write_text("mine")
    with pytest.raises(QCompileError, match=r"overwrite model\.py, which changed since"):
        place(SECOND)
    assert contents() == FIRST | {"model.py": b"mine", "first.h": b"mine"}
    Path("build/model.py").rename("build/camera.py")
    place(SECOND)
    assert contents() == SECOND | {"camera.py": b"mine", "first.h": b"mine"}


def test_a_damaged_library_is_built_again():
    place(FIRST)
    Path("build/libmodel.so").write_bytes(b"\0fi")
    place(SECOND)
    assert contents() == SECOND


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("moves", range(5))
@pytest.mark.parametrize("had_build", [False, True])
def test_a_killed_build_is_mended_by_the_next(moves, had_build):
    if had_build:
        place(FIRST)
    if not (child := os.fork()):
        replace, left = Path.replace, iter(range(moves, -1, -1))
        Path.replace = lambda *paths: (
            replace(*paths) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        )
        try:
            place(SECOND)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert Path("build/manifest.json").exists() == (had_build and not moves)
    place(FIRST)
    assert contents() == FIRST
    assert not list(Path().rglob(".*"))


def test_builds_into_one_folder_take_turns():
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(place, [FIRST, SECOND] * 8))
    assert contents() in (FIRST, SECOND)
    listed = json.loads(Path("build/manifest.json").read_text())["files"]
    assert listed == {name: digest(data) for name, data in contents().items()}
