"""The manual's Python examples run, in order, page by page."""

import re
from pathlib import Path

import dask
import numpy as np
import pytest

from spores_dask.config import Settings

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {"__name__": "__main__"}
    rng = np.random.default_rng(0)
    ratings = rng.integers((1, 1, 0), (2000, 900, 11), (8000, 3))  # in the form of the tutorial's download
    (tmp_path / "ratings.dat").write_text("".join(f"{u}::{f:07}::{r}::1365029107\n" for u, f, r in ratings))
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
