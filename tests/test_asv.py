"""A short slice of the asv suites, so that they cannot rot.

asv starts a process for every figure, and several that import every suite. So test_gate.py runs it on a user's
repository, and our suites run through its runner in this process. A new suite costs only its import, and any row that
it adds to `SLICE`.
"""

import importlib.resources
import itertools
import math
import re
import runpy
import shutil
from pathlib import Path

import dask
import pytest
from asv.config import Config
from asv_runner.discovery import disc_benchmarks

from benchmarks import environment, libraries
from spores_dask.bench.asv_plugin import long_series
from spores_dask.bench.data import SIZES

ROOT = Path(__file__).parents[1]
SLICE = {
    "workloads.Expressions.time_run": [("als_loss", "baseline"), ("als_loss", "optimized")],
    "workloads.Measures.track_tasks": [("als_loss", "baseline"), ("als_loss", "optimized")],
    "scaling.Problem.track_time": [("rank", factor) for factor in (0.25, 1, 4)],
    "cost_model.BillionEntries.track_predicted": [(8, "tasks")],
    "cost_model.BillionSweep.track_predicted": [(8, "tasks")],
    "dense.Dense.track_left_to_dask": [("A @ v",)],
    "readers.Readers.track_time_over_plain": [("npz",)],
    "textbook.Textbook.track_first_call": [("linear_kernel_ridge",)],
    "selections.Tutorials.track_first_call": [("held_out_pairs",)],
    "libraries.Xarray.track_time": [(next(text for text in libraries.XARRAY if "isel" in text),)],
    "gradients.Derived.track_seconds": [("GLM",)],
}


@pytest.fixture(scope="module")
def series():
    return {benchmark.name: benchmark for benchmark in disc_benchmarks(str(ROOT / "benchmarks"))}


def test_every_series_takes_the_arguments_that_asv_gives_it(series):
    assert [name for name, benchmark in series.items() if not benchmark.check(str(ROOT / "benchmarks"))] == []


def figure(benchmark, parameters):
    benchmark.set_param_idx(list(itertools.product(*benchmark.params)).index(tuple(map(repr, parameters))))
    assert not benchmark.do_setup(), "it was skipped"
    try:
        found = benchmark.do_run()
    finally:
        benchmark.do_teardown()
    return found["samples"][0] if isinstance(found, dict) else found


@pytest.mark.parametrize("name", SLICE)
def test_a_slice_gives_figures(series, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment, "SIZE", SIZES["tiny"])
    monkeypatch.setattr(environment, "SCENARIO", environment.SCENARIO._replace(size="tiny"))
    with dask.config.set({"spores.dense": "auto"}):
        series[name].set_cache(series[name].do_setup_cache())
        figures = [figure(series[name], parameters) for parameters in SLICE[name]]
    assert all(0 <= value < math.inf for value in figures)


def test_each_specialist_has_its_ratio(series):
    rows = {"GLM": {"ours": 2.0, "ours, tuned": 1.0, "sklearn": 10.0, "glum": 6.0}, "ALS": {"ours": 1.0}}

    def tracked(name, parameter):
        (benchmark := series[f"specialists.AgainstSpecialists.track_{name}"]).set_cache(rows)
        return figure(benchmark, [parameter])

    assert [tracked("peer_over_ours", f"GLM, {library}") for library in ("sklearn", "glum")] == [5, 3]
    assert [tracked(f"fastest_peer_over_ours{how}", "GLM") for how in ("", "_tuned")] == [3, 6]
    assert math.isnan(tracked("peer_over_ours", "ALS, implicit"))


def test_a_plain_run_has_the_tracked_benchmarks_and_opens_on_the_three_models(series, monkeypatch):
    monkeypatch.chdir(ROOT)
    long = "|".join(long_series(Config.load()))
    groups = sorted({name.partition(".")[0] for name in series if not re.match(long, name)})
    tracked = ["ALS", "GLM", "PNMF", *sorted(environment.names("expressions"))]
    assert groups == [*tracked, *(f"work_of_{name}" for name in tracked)]


@pytest.mark.parametrize(
    ("variable", "value"), [("SIZE", "tiny"), ("RANK", "3"), ("DATA", "r.csv"), ("SCHEDULER", "tcp://127.0.0.1:1")]
)
def test_another_scenario_gives_a_series_another_name_and_version(monkeypatch, variable, value):
    def track_time():
        return 1

    monkeypatch.setenv(f"SPORES_BENCH_{variable}", value)
    renamed = runpy.run_path(environment.__file__)["follows_scenario"](track_time)
    assert renamed() == 1 and renamed.version and ".track_time_at_" in renamed.benchmark_name


def test_every_suite_that_reads_the_scenario_follows_it():
    for path in (ROOT / "benchmarks").glob("*.py"):
        text = path.read_text()
        if re.search(r"environment\.(SIZE|SCENARIO|TARGET|operands)", text):
            assert "@environment.follows_scenario" in text, path.name


def test_the_offline_site_loads_only_its_own_files(tmp_path):
    site = shutil.copytree(importlib.resources.files("asv") / "www", tmp_path / "html")
    script = runpy.run_path(str(ROOT / "scripts" / "offline_site.py"))
    packed = {path: b"" for _, path in script["LIBRARIES"].values()}
    script["localize"].__globals__["download"] = lambda package: packed
    script["localize"](site)
    loaded = re.findall(r'<(?:script|link)[^>]*(?:src|href)="([^"]*\.(?:js|css))"', (site / "index.html").read_text())
    assert len(loaded) > 10 and all((site / name).is_file() for name in loaded)
