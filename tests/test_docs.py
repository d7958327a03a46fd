"""The manual's Python examples run, in order, page by page."""

import re
from pathlib import Path

import dask
import pytest

from spores_dask.config import Settings

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    text, names = page.read_text(), {"__name__": "__main__"}
    for name in set(re.findall(r'"(\w+\.(?:mtx|svm)\.gz)"', text)):
        (tmp_path / name).symlink_to(request.getfixturevalue("shared_data") / name)
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"spores.dense": "auto"}):
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
    assert len(names) > 2


def test_every_option_is_described_and_every_link_leads_somewhere():
    described = (ROOT / "docs" / "configuration.md").read_text()
    assert all(f"`spores.{name.replace('_', '-')}`" in described for name in Settings._fields)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert all(
            (page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
        ), page
