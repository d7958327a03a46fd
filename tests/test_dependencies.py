"""Each dependency is declared, and does what we ask of it. `scripts/test-floors --short` runs these on the lowest."""

import ast
import gzip
import importlib
import importlib.metadata
import pkgutil
import sys
import tomllib

import numpy as np
import pandas as pd
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import spores_dask as sd
from spores_dask import models
from spores_dask.plan.extract import ilp

from .helpers import as_if_large, assert_optimized, cells_of, dense, random_sparse, saved, to_dask
from .test_processes import ROOT, run

x = random_sparse((30, 20))


def test_every_module_imports_and_what_it_imports_is_declared():
    for module in pkgutil.walk_packages(sd.__path__, "spores_dask."):
        if not module.name.endswith(("__main__", ".asv_plugin")):  # only asv imports that plugin
            importlib.import_module(module.name)
    imported = set()
    for path in set(ROOT.glob("spores_dask/**/*.py")) - {ROOT / "spores_dask/bench/asv_plugin.py"}:
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}
    providers = importlib.metadata.packages_distributions()
    for name in imported - sys.stdlib_module_names - {"spores_dask"}:
        assert declared.intersection(map(canonicalize_name, providers[name])), name


def test_the_integer_program_and_compiled_kernels(monkeypatch):
    solved, solve = [], ilp.solve
    monkeypatch.setattr(ilp, "solve", lambda *arguments: solved.append(1) or solve(*arguments))
    u, v = (np.random.default_rng(n).random((n, 3)) for n in x.shape)
    X, U, V = to_dask(x, (15, 20)), to_dask(u, 15, "numpy"), to_dask(v, 20, "numpy")
    with as_if_large(kernels="always"):
        assert_optimized(((X - U @ V.T) ** 2).sum(axis=1), ((x - u @ v.T) ** 2).sum(axis=1))
    assert solved


def test_files_in_each_librarys_format(tmp_path):
    cells = {("José", "Amélie"): 5, ("Zoë", "Léon"): 3}
    frame = pd.DataFrame([(*ids, value) for ids, value in cells.items()], columns=["user", "item", "rating"])
    frame.to_parquet(tmp_path / "ratings.parquet")
    compressed = saved(tmp_path, gzip.compress(frame.to_csv(index=False).encode("utf-16")), "ratings.csv.gz")
    assert cells_of(compressed) == cells_of(tmp_path / "ratings.parquet") == cells
    sd.write_matrix(to_dask(x, 10), tmp_path / "matrix")
    np.testing.assert_array_equal(dense(sd.read_matrix(tmp_path / "matrix").compute()), x)


def test_a_model_is_fitted_saved_and_loaded(tmp_path):
    y = x @ np.arange(20.0) + 2
    models.GLM(alpha=0, tol=1e-10).fit(to_dask(x, (15, 20)), y).save(tmp_path / "model")
    np.testing.assert_allclose(models.load(tmp_path / "model").predict(x), y, rtol=1e-4)


def test_text_ids_are_read_on_a_cluster(tmp_path):
    run("text_ids_on_cluster.py", tmp_path)
