"""What was written against a release, or stored with it, keeps working. formats/record_release.py made the records."""

import json
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
from sklearn.base import clone

import spores_dask as sd
from spores_dask.cli.main import main

from .formats import record_release as now

ROOT = Path(__file__).parents[1]
RELEASE = ROOT / "tests" / "formats" / "release-0.1.0"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def recorded(part):
    return json.loads((RELEASE / f"{part}.json").read_text())


def test_public_names_take_the_same_arguments():
    current = now.signatures()
    for name, old in recorded("signatures").items():
        assert name in current
        if old is not None:
            new, positional = current[name], [parameter for parameter in old if parameter[1] in POSITIONAL]
            assert new[: len(positional)] == positional and all(parameter in new for parameter in old), name
            added = [parameter for parameter in new if parameter not in old]
            assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_a_plan_has_its_attributes():
    X = sd.asarray(now.X)
    plan = sd.explain(X.T @ (X @ np.ones(4)))
    fields = "cost_before cost_after before after left_to_dask expanded tasks bytes_moved task_bytes planning_seconds"
    for value, names in ((plan, fields), (plan.stages[0], "formula method shape density seconds")):
        assert not [name for name in names.split() if not hasattr(value, name)]


def test_the_commands_take_the_same_flags():
    old, new = recorded("flags"), now.flags()
    assert {flag: new.get(flag) for flag in old} == old
    commands = {flag.rpartition(" ")[0] for flag in old}
    assert not [flag for flag in new.keys() - old.keys() if new[flag][1] and flag.rpartition(" ")[0] in commands]


def test_config_keys_are_known_and_take_their_values():
    old, X = recorded("config"), sd.asarray(now.X)
    assert not old.keys() - dask.config.get("spores").keys()
    with dask.config.set({f"spores.{key}": value for key, value in old.items() if value is not None}):
        assert sd.compute((X * X).sum())[0] == (now.X * now.X).sum()
    choices = (
        "matching sample, extraction greedy, dense always, layout rows, layout columns, layout grid, cost nonzeros"
    )
    for key, value in map(str.split, f"{choices}, kernels always, kernels never".split(", ")):
        with dask.config.set({f"spores.{key}": value}):
            assert sd.compute((X * X).sum())[0] == (now.X * now.X).sum()


def test_asv_series_keep_their_names_parameters_and_history():
    # In a new process, because asv changes how modules are imported, and the suites list the benchmarks of the moment.
    code = "import json; from tests.formats.record_release import series; print(json.dumps(series('.')))"
    current = json.loads(subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout)
    for name, old in recorded("series").items():
        new = current[name]
        assert (new["version"], new["unit"]) == (old["version"], old["unit"]), f"give {name} its former `version`"
        assert all(set(before) <= set(after) for before, after in zip(old["params"], new["params"], strict=True)), name


@pytest.mark.parametrize("kind", now.KINDS)
def test_a_stored_model_gives_the_same_answers_and_goes_on_working(kind, tmp_path):
    model = sd.models.load(RELEASE / f"{kind}.npz")
    model.save(tmp_path / "again")
    for copy in (model, sd.models.load(tmp_path / "again")):
        found = now.answers(copy)
        for method, expected in recorded("answers")[kind].items():
            np.testing.assert_allclose(found[method], expected, rtol=1e-6, atol=1e-9)
    assert clone(model).get_params().items() >= now.KINDS[kind].items()
    last = model.loss_history_[-1]
    assert model.set_params(warm_start=True, max_iter=1).fit(now.X, now.Y).loss_history_[0] <= last * (1 + 1e-9)


def test_the_command_line_serves_a_saved_model_by_its_ids_and_compares_a_saved_run(capsys):
    assert main(["predict", str(RELEASE.parent / "model-v1.npz"), "--recommend", "1"]) == 0
    output = capsys.readouterr()
    assert ",1,Heat," in output.out.splitlines()[1] and not output.err
    assert main(["bench", "--compare", *(str(RELEASE.parent / f"bench-v{n}.json") for n in (2, 1))]) == 0
    assert "als_loss" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["X.max()", "2 * X.min(0)", "X.any(1)", "X.std()", "X.std(0)", "(X > 0) @ (X > 0).T"])
def test_what_was_left_to_dask_keeps_its_type(text):
    array = eval(text, {"X": sd.asarray(now.X)})
    (result,), stock = sd.compute(array), array.compute()
    assert not sd.explain(array).left_to_dask
    assert type(result) is type(stock)
    np.testing.assert_allclose(result.todense(), stock.todense())
