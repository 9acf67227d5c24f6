import runpy

import qcompile
from support import REPOSITORY

WRITER = runpy.run_path(REPOSITORY / "docs" / "write_api.py")


def test_the_page_is_current():
    assert WRITER["PAGE"].read_text("utf-8") == WRITER["reference"](), "run docs/write_api.py"


def test_every_function_and_class_at_the_root_is_described():
    page = WRITER["reference"]()
    names = [name for name in qcompile.__all__ if callable(getattr(qcompile, name))]
    assert [name for name in names if f"\n### {name}\n" not in page] == []
