import re
import runpy
import shlex

import pytest
from typer.main import get_command

from qcompile.cli import app
from qcompile.common import specs
from qcompile.methods import METHODS
from qcompile.training import Recipe
from support import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_commands_parse_and_name_real_methods_and_recipes():
    text = "".join(page.read_text() for page in PAGES)
    lines = re.findall(
        r"^qcompile (\w+.*)", "".join(re.findall(r"(?s)```sh\n(.*?)```", text)), re.M
    )
    assert len(lines) > 30
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        given = get_command(app).commands[name].make_context(name, arguments).params
        for method in given.get("method") or ():
            specs.create("method", method, METHODS)
        assert not given.get("recipe") or (REPOSITORY / given["recipe"]).is_file()


def test_every_recipe_key_and_method_is_documented():
    keys = (REPOSITORY / "docs" / "training.md").read_text()
    assert [key for key in Recipe.model_fields if f"`{key}`" not in keys] == []
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in METHODS if not re.search(rf"(`|--method |/){name}\b", text)] == []


def test_tables_show_the_recorded_figures(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    with_tables = runpy.run_path(REPOSITORY / "benchmarks" / "tables.py")["with_tables"]
    assert [page.name for page in PAGES if with_tables(page.read_text()) != page.read_text()] == []
