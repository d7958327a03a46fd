"""What depends on imports, the environment or a cluster: each program in `programs` runs in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import dask
import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments, **environment):
    defaults = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]]),
        "PLAIN_SPARSE": "1",  # our own cache of its code is among what these programs test
        "DASK_SPORES__CACHE_DIR": dask.config.get("spores.cache-dir"),
    }
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT / "tests" / "programs",
        env=os.environ | defaults | environment,
        capture_output=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    return done.stdout.decode()


@pytest.mark.parametrize("order", ["package_first", "clients_first"])
def test_clusters_keep_fill_values(order):
    run("clusters.py", order)


def test_a_lost_private_name_gives_a_warning_and_stock_dask():
    run("lost_names.py")


def test_first_use_from_threads_with_little_memory_and_ascii_output(tmp_path):
    printed = run("first_use.py", PYTHONIOENCODING="ascii", DASK_SPORES__CACHE_DIR=str(tmp_path))
    assert "sum_" in printed and r"\u03bb: 500" in printed


def test_commands_print_on_a_narrow_encoding(tmp_path):
    ratings, model = tmp_path / "ratings.csv", tmp_path / "мodel"
    ratings.write_text("user,item,rating\nann,東京,5\nann,b,1\nbob,b,2\nbob,c,4\n", encoding="utf-8")
    commands = [
        ["explain", "(λ * λ).sum()", "λ=300x200", "--relational"],
        ["fit", "als", str(ratings), "--out", str(model), "--rank", "1"],
        ["predict", str(model), "--recommend", "1"],
    ]
    program = f"from spores_dask.cli.main import main; assert not any(map(main, {commands!a}))"
    printed = run("-c", program, PYTHONIOENCODING="cp1252")
    assert "sum_" in printed and r"\u043codel" in printed and "bob,1,東京," in printed


def test_no_two_variants_of_cached_code_share_a_path(tmp_path):
    """Where they do, two processes that save at once can leave one's code under the other's signature."""
    cache = {"DASK_SPORES__CACHE_DIR": str(tmp_path)}
    hits = [run("compile_variants.py", **cache, **cpu) for cpu in ({}, {"NUMBA_CPU_NAME": "generic"}, {})]
    assert list(map(int, hits)) == [0, 0, 2]
    assert len(list(tmp_path.glob("kernels/*.o"))) == 2
