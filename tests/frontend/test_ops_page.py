import runpy

from support import REPOSITORY


def test_the_table_of_supported_ops_is_current():
    writer = runpy.run_path(REPOSITORY / "docs" / "write_ops.py")
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "run docs/write_ops.py"
