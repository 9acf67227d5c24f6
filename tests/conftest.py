import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def real_data():
    if "QCOMPILE_TEST_DATA" not in os.environ:
        pytest.skip("QCOMPILE_TEST_DATA does not name a folder of real data sets")
    return Path(os.environ["QCOMPILE_TEST_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns its standard output."""
    from qcompile.cli import main

    def run(*arguments, fails=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        run.output = capsys.readouterr()
        assert "Traceback" not in run.output.err
        assert (ended.value.code != 0) == (fails is not None), run.output.err
        assert (fails or "") in run.output.err
        return run.output.out

    return run
