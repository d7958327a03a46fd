"""The examples of the README and the manual run as a reader runs them: each in a new process, in a page's order."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

from spores_dask.config import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need the reader's cluster, or many minutes. test_cluster_command.py starts one for the example of `connect`.
NEEDS_A_CLUSTER = re.compile(r"^spores-dask cluster|cluster\.json|sd\.connect\(|SLURMCluster")
# test_gate.py has the repository that --against and --init need.
CANNOT_RUN = re.compile(rf"://|--size (quick|standard)|--against|--init|{NEEDS_A_CLUSTER.pattern}")


def examples(page):
    """Each script or command as (language, text). Python without an import goes on from the script before it."""
    found = []
    # In running text, a command with less than two arguments is only being named.
    pattern = r"```(\w*)\n(.*?)```|`(spores-dask \w+ [^` ]+ [^`]+)`"
    for language, block, inline in re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL):
        if language != "python":
            commands = re.findall(r"^spores-dask .*", block.replace("\\\n", "") or " ".join(inline.split()), re.M)
            found += [["sh", command] for command in commands if not CANNOT_RUN.search(command)]
        elif NEEDS_A_CLUSTER.search(block):
            continue
        elif re.search(r"^(import|from) ", block, re.M):
            found.append([language, block])
        else:
            next(example for example in reversed(found) if example[0] == language)[1] += block
    return found


@pytest.fixture
def folder(tmp_path):
    """With the files that a reader is taken to have."""
    rng = np.random.default_rng(0)
    users, films = np.divmod(rng.choice(39 * 29, 200, replace=False), 29)  # too few for a search, and no pair twice
    ratings = np.column_stack([users + 1, films + 1, rng.integers(0, 11, 200)])
    (tmp_path / "ratings.dat").write_text("".join(f"{u}::{f:07}::{r}::1365029107\n" for u, f, r in ratings))
    (tmp_path / "ratings.csv").write_text("user,item,rating\n" + "".join(f"{u},{f},{r}\n" for u, f, r in ratings))
    for name in ("old.json", "new.json"):
        shutil.copy(ROOT / "tests" / "formats" / "bench-v2.json", tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, folder):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "DASK_SPORES__STRICT": "True",  # so that no example passes on a fallback
        "DASK_SPORES__CACHE_DIR": dask.config.get("spores.cache-dir"),
    }
    for language, text in examples(page):
        if language == "python":
            (folder / "mine.py").write_text(text, encoding="utf-8")
        command = [sys.executable, "mine.py"] if language == "python" else ["sh", "-c", text]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, f"{text}\n{done.stdout}\n{done.stderr}"


def test_the_tutorials_own_model_predicts_real_ratings(tmp_path):
    if not (source := ROOT.parent / "shared" / "data" / "movietweetings_100k.mtx.gz").exists():
        pytest.skip("MovieTweetings is not in ../shared/data")
    shutil.copy(source, tmp_path / "ratings.dat")
    (text,) = (text for _, text in examples(ROOT / "docs" / "tutorial.md") if "sd.minimize" in text)
    done = subprocess.run([sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True)
    assert float(re.findall(r"RMSE: (.*)", done.stdout)[0]) <= 1.55, done.stderr


def test_no_example_is_passed_over():
    written, found = (
        "".join(page.read_text(encoding="utf-8") for page in PAGES),
        [e for p in PAGES for e in examples(p)],
    )
    for example in re.findall(r"```python\n(.*?)```", written, re.DOTALL) + re.findall(r"\n(spores-dask .*)", written):
        assert CANNOT_RUN.search(example) or any(example in text for _, text in found), example


def test_every_option_is_described_and_every_link_leads_somewhere():
    described = (ROOT / "docs" / "configuration.md").read_text()
    assert all(f"`spores.{name.replace('_', '-')}`" in described for name in Settings._fields)
    for page in PAGES:
        assert all(
            (page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
        ), page
