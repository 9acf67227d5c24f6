import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import REPOSITORY, require

PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def source():
    shutil.copytree(
        REPOSITORY,
        "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"),
    )
    return Path("source").resolve()


def check_installed(requirement):
    subprocess.run([*PIP, "--target", "site", requirement], check=True)
    shutil.rmtree("source")
    assert {path.name.partition("-")[0] for path in Path("site").iterdir()} == {"bin", "qcompile"}
    # Without site, so that the checkout's own editable install is out of reach.
    environment = os.environ | {
        "PYTHONPATH": f"{Path('site').resolve()}:{sysconfig.get_path('purelib')}"
    }
    program = (
        "from contextlib import suppress\nfrom qcompile.cli import main\n"
        "for command in ('train --set steps=2', 'build --target arm --out arm'):\n"
        "    with suppress(SystemExit): main(command.split())"
    )
    subprocess.run([sys.executable, "-S", "-c", program], env=environment, check=True)
    assert Path("arm/libmodel.so").read_bytes()[18] == 183  # ELF's number for AArch64


def test_a_wheel_built_from_the_sdist_trains_and_builds(source):
    subprocess.run([sys.executable, "-m", "build", "-n", "-o", "dist", source], check=True)
    (wheel,) = Path("dist").glob("*.whl")
    sources = {f"qcompile/{f.relative_to(source)}" for f in source.glob("runtime/*/*.[ch]")}
    assert sources and sources <= set(zipfile.ZipFile(wheel).namelist())
    check_installed(wheel)


def test_an_install_from_git_trains_and_builds(source):
    require(shutil.which("git"), "Git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    check_installed(f"git+{source.as_uri()}")
