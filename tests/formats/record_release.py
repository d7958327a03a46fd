"""Records what a release promises, for tests/test_released.py. Usage, in a checkout of the release: FOLDER

It writes the interface that the manual shows, and a saved model of each kind with their answers.
"""

import argparse
import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import scipy.sparse
from asv_runner.discovery import disc_benchmarks

import spores_dask as sd
from spores_dask.cli.main import main

X = scipy.sparse.csr_array(
    np.array([[5.0, 0, 1, 0], [0, 4, 0, 2], [3, 0, 0, 1], [0, 1, 2, 0], [4, 0, 2, 0], [0, 3, 0, 3]])
)
Y = np.array([0, 1, 2, 1, 0, 1])
KINDS = {
    "ALS": {"n_components": 2, "random_state": 0},
    "PNMF": {"n_components": 2, "random_state": 0},
    "GLM": {"family": "poisson", "alpha": 0.1},
    "L2SVM": {},
    "MLR": {},
}


def signatures():
    """Each public name, and each public member of our classes, with its parameters if it can be called."""
    found = {}
    for module in (sd, sd.models, sd.bench):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = value = getattr(module, name)
            for owner in reversed(value.__mro__) if isinstance(value, type) else ():
                members = [key for key in vars(owner) if owner.__module__.startswith("spores_dask") and key[0] != "_"]
                found |= {f"{module.__name__}.{name}.{member}": getattr(value, member) for member in members}
    return {name: parameters(value) for name, value in found.items() if not name.endswith("_request")}  # scikit-learn's


def parameters(value):
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception | sd.Plan)):  # we make those
        return None
    declared = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in declared]


def flags(parser=None, command="spores-dask"):
    """Each flag and positional argument of each command, with how many values it takes, and if it is required."""
    if parser is None:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
            parse.return_value.run.return_value = 0
            main([])
        parser = parse.call_args.args[0]
    found = {}
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}")
        else:
            names = action.option_strings or [action.dest]
            found |= {f"{command} {name}": [action.nargs, action.required] for name in names}
    return found


def series(root):
    """asv keeps a series' past results only while its version stays the same."""
    benchmarks = disc_benchmarks(str(Path(root).resolve() / "benchmarks"))
    return {b.name: {"version": b.version, "unit": b.unit, "params": b.params} for b in benchmarks}


def answers(model):
    name = type(model).__name__
    calls = {"transform" if name in ("ALS", "PNMF") else "predict": (X,)}
    calls |= {"ALS": {"predict": ([0, 1], [1, 2]), "recommend": ([0, 1], 2)}, "MLR": {"predict_proba": (X,)}}.get(
        name, {}
    )
    return {method: getattr(model, method)(*arguments).tolist() for method, arguments in calls.items()}


def record(folder):
    folder.mkdir(exist_ok=True)
    models = {name: getattr(sd.models, name)(max_iter=5, tol=0, **params).fit(X, Y) for name, params in KINDS.items()}
    for name, model in models.items():
        model.save(folder / f"{name}.npz", overwrite=True)
    shown = {word for page in Path("docs").glob("*.md") for word in re.findall(r"\w+", page.read_text("utf-8"))}
    parts = {
        "signatures": {name: found for name, found in signatures().items() if name.rpartition(".")[2] in shown},
        "flags": flags(),
        "config": dask.config.get("spores"),
        "series": series("."),
        "answers": {name: answers(model) for name, model in models.items()},
    }
    for part, entries in parts.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
