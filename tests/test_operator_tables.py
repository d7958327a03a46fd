"""The tables of operators, functions and rewrites, row by row."""

import ast
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.special

import spores_dask as sd
from spores_dask.config import Tuning
from spores_dask.ir import functions, interpreter, polynomial, zeros
from spores_dask.ir.nodes import Builder, Node, Program, Ref, UnknownOperatorError
from spores_dask.lift.lifting import lift
from spores_dask.lower.codegen import kernel
from spores_dask.plan.cost import Rates
from spores_dask.plan.machine import Machine
from spores_dask.plan.search.rules import rewrites
from spores_dask.plan.search.rules.rewriter import Rewriter
from spores_dask.report.notation import Notation
from spores_dask.runtime import vectorized
from spores_dask.runtime.chunks import Tile
from spores_dask.runtime.kernels import run_kernel
from spores_dask.runtime.program import Buffer, Op, Stage
from spores_dask.runtime.store import Store

from .helpers import assert_optimized, random_sparse, to_dask

STRANGE = Node("median", (Ref(0, (0,)),), (), (3,))
PROGRAM = Program((Node("leaf", (), (3,), attr=0), STRANGE), (Ref(1),))
OPS = Op("load", (), (0,), "float64", 0), Op("median", (0, 0), (0,), "float64")
PASSES = {
    "builder": lambda: Builder().like(STRANGE, STRANGE.operands),
    "zeros": lambda: zeros.zero_sets(STRANGE),
    "search": lambda: STRANGE.is_algebraic,
    "interpreter": lambda: interpreter.evaluate(STRANGE, [np.ones(3)], (), ()),
    "polynomial": lambda: polynomial.Expander(PROGRAM.nodes, lambda _: {}, 9, 9).expand(STRANGE),
    "cost": lambda: Rates(Machine()).dense(STRANGE, 3),
    "notation": lambda: Notation(PROGRAM, ["x"], (), False).lines(["y"]),
    "kernel": lambda: kernel.write_kernel(
        (Stage(1, (0,), (3,), OPS),), dict.fromkeys((0, 1), Buffer((3,), "float64", False)), [1], Tuning()
    ),
    "NumPy": lambda: vectorized.evaluate(OPS, (0,), lambda _: vectorized.LabelledArray(np.ones(3), (0,))),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_raises_on_an_operator_that_it_does_not_know(name):
    with pytest.raises(UnknownOperatorError, match="median"):
        PASSES[name]()


@pytest.mark.parametrize("shape", [(242,), (11, 22)], ids=["scalars", "lanes"])
def test_the_code_of_every_function_agrees_with_numpy(shape):
    """All in one kernel. A new row is tested here without more ado."""
    values = [-np.inf, -2.5, -1, -0.0, 0, 0.3, 1, 2, 40, np.inf, np.nan]
    arguments = np.array(np.meshgrid(values, values, [0, 7.0])).reshape(3, *shape)
    rows = {name: row for name, row in functions.FUNCTIONS.items() if row.code and not name.startswith("bitwise")}
    counts = [len({"a", "b", "c"} & set(compile(row.code, "", "eval").co_names)) for row in rows.values()]
    results = compiled_functions(dict(zip(rows, counts, strict=True)), arguments)
    for (name, row), count, got in zip(rows.items(), counts, results, strict=True):
        with np.errstate(all="ignore"):
            expected = functions.named(name)(*arguments[:count])
        np.testing.assert_allclose(got, expected, rtol=1e-13, atol=1e-300, err_msg=name)
        for n in row.absorbs:
            assert not np.nan_to_num(expected[arguments[n] == 0]).any(), name


def compiled_functions(counts, arguments):
    shape, labels, first = arguments[0].shape, tuple(range(arguments[0].ndim)), len(arguments)
    stages = []
    for target, (name, count) in enumerate(counts.items(), first):
        call = Op("map", tuple(range(count)), labels, "float64", functions.Call(name, ("float64",) * count))
        stages.append(
            Stage(target, labels, shape, (*(Op("load", (), labels, "float64", n) for n in range(count)), call))
        )
    store = Store(dict.fromkeys(range(first + len(stages)), Buffer(shape, "float64", False)), frozenset())
    store.tiles.update({n: [Tile(values, tuple((0, size) for size in shape))] for n, values in enumerate(arguments)})
    run_kernel(
        kernel.write_kernel(tuple(stages), store.buffers, store.buffers, Tuning()),
        store,
        (),
        dict.fromkeys(store.buffers, ()),
    )
    return [store.tiles[stage.target][0].values for stage in stages]


def test_exp_and_log_are_within_two_units_of_numpy():
    rng, special = (
        np.random.default_rng(0),
        [0, -0.0, -1, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 709.7, 709.9, -745, -745.2],
    )
    x = np.concatenate(
        [200 * rng.normal(size=10**5), 2 * rng.random(10**5), np.exp(100 * rng.normal(size=10**4)), special]
    )
    for function, got in zip((np.exp, np.log), compiled_functions({"exp": 1, "log": 1}, x[None]), strict=True):
        with np.errstate(all="ignore"):
            finite = np.isfinite(expected := function(x))
        np.testing.assert_array_max_ulp(got[finite], expected[finite], 2)
        np.testing.assert_array_equal(got[~finite], expected[~finite])


def test_a_function_with_a_row_is_lifted_though_it_is_no_ufunc():
    x = random_sparse((9, 7))
    assert_optimized(
        to_dask(x, 4, "numpy").map_blocks(scipy.special.softplus).sum(axis=0), np.logaddexp(0, x).sum(axis=0)
    )


EXAMPLES = {
    "a value that vanishes is masked": "np.log(1 + X) + np.exp(Y) - 1",
    "a count is a sum of floats": "(u[:, None] > v).sum(axis=0)",
    "a square drops an absolute value": "abs(X - v) ** 2",
    "an outer product divides by factors": "X / np.outer(u, v)",
    "a reduction counts its absent cells": "np.exp(X - v + Y).sum(axis=0) + (X - v).max(axis=0) + (X + 1).prod(axis=0)",
    "a sum takes a product apart": "(v - u @ X).sum()",
    "a ranking visits the entries": "(X - v).max(axis=1) + (X - v).argmin(axis=1) + X.argmax(axis=1)",
    "equal to a position is one-hot": "X.argmax(axis=1)[:, None] == np.arange(7)",
    "NaN is where an operand's is": "np.nanmean((w[:, None] - v) ** 2 * u[:, None], axis=0)",
}


@pytest.mark.parametrize("name", [*rewrites.ALWAYS, *rewrites.PREPARE])
def test_a_rewrite_applies_and_keeps_the_value(name):
    values = {
        "X": random_sparse((9, 7), 0.1),
        "Y": random_sparse((9, 7), 0.1, 1),
        "u": np.arange(1.0, 10),
        "v": np.arange(1.0, 8),
        "w": np.where(np.arange(9) == 2, np.nan, np.arange(9.0)),
    }
    arrays = {key: to_dask(value, 4, "coo" if key.isupper() else "numpy") for key, value in values.items()}
    array = eval(EXAMPLES[name], {"np": da, **arrays})
    (lifted,) = lift(array.dask, [array.name], (), {}).parts
    plain, rewritten = (
        Rewriter(lifted.program, lifted.inputs, name in rewrites.ALWAYS).run(*rules).program
        for rules in ([], [(rewrites.ALWAYS | rewrites.PREPARE)[name]])
    )
    assert rewritten != plain
    leaves = [next(values[key] for key in arrays if arrays[key].name == leaf) for leaf in lifted.leaves]
    (value,) = interpreter.interpret(rewritten, lifted.inputs, leaves, lifted.scalars)
    value = value.transpose(np.argsort(rewritten.outputs[0].labels))
    np.testing.assert_allclose(value, eval(EXAMPLES[name], {"np": np, **values}), atol=1e-14)


def test_private_names_of_other_libraries_are_imported_in_one_folder():
    for path in Path(sd.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "compat" else ():
            if isinstance(node, ast.ImportFrom) and not node.level and node.module != "__future__":
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                assert not any(name.startswith("_") for name in names), f"{path.name}: {ast.unparse(node)}"
