import pytest

from qcompile.training import train
from support import tiny_recipe


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A narrow copy of the demo's binary network."""
    return train(tiny_recipe("xnor", steps=200), tmp_path_factory.mktemp("digits") / "run")


@pytest.fixture(scope="session")
def digits_graph(digits_run):
    return digits_run.graph()
