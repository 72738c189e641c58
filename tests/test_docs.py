import re

import pytest

from tests import pages
from tests.shell import ROOT, forked, fresh

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def each(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.stem)


@each(
    [page for page in PAGES if any(kind in ("python", "pycon") for kind, _ in pages.blocks(page))]
)
def test_the_examples_run(page, tmp_path):
    if page.stem == "paddle":  # as its readers would, without torch in the process
        run = fresh("-P", pages.__file__, page, folder=tmp_path)
    else:
        run = forked(pages.__file__, page, folder=tmp_path)
    assert run.code == 0, run.out + run.err


def test_the_readme_shows_the_real_report():
    (script, shown), *_ = pages.shown_runs(ROOT / "README.md")
    assert forked("finitely", "run", script, folder=ROOT).err.strip() in shown


@each(PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in readme
    ] == []
