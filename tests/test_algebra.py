"""The rules, the canonical form and the integer program, each against an independent answer."""

import itertools
import random
import re

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spores_dask as sd
from spores_dask.plan.extract import greedy, ilp
from spores_dask.plan.extract.options import Goal, Option
from spores_dask.plan.search.rules import equalities as rules

N, AXES = 3, {"i": 0, "j": 1, "k": 2}
RULES = {**rules.REORDER, **rules.FACTOR, **rules.EXPAND, **rules.FOLD}


def evaluate(term, values):
    """A relation is an N x N x N array over the indices i, j and k."""
    grid = np.indices((N,) * 3)

    def rename(old, new, a):
        return a[tuple(grid[new if axis == old else axis] for axis in range(3))]

    operators = {
        "Join": np.multiply, "Scale": np.multiply, "times": np.multiply, "Union": np.add, "plus": np.add,
        "over": np.divide, "bigrat": np.divide, "bigint": float, "Const": float, "Rename": rename,
        "Agg": lambda i, a: np.broadcast_to(a, (N,) * 3).sum(i, keepdims=True) + 0 * grid[0],
        "Delta": lambda i, j: 1.0 * (grid[i] == grid[j]), "At": lambda p, a: np.where(p != 0, a, 0),
        "Map1": lambda f, a: np.cos(a) if f else 1 / a, "Map2": lambda f, a, b: np.cos(a - b),
    }  # fmt: skip
    code = term.replace("(+", "(plus").replace("(*", "(times").replace("(/", "(over")
    return eval(re.sub(r"\((\w+),", r"\1(", code.replace(" ", ",")), operators | values) + 0 * grid[0]


@pytest.mark.parametrize("name", RULES)
def test_rule_holds_numerically(name):
    left, right, when = RULES[name]
    rng = np.random.default_rng(0)
    values = (
        {n: rng.random((N,) * 3) for n in "abcd"}
        | AXES
        | {"x": 1.7, "y": -0.3, "f": 1, "p": rng.integers(0, 2, (N,) * 3)}
    )
    for relation, index in re.findall(r"set-not-contains \(free (?:\(Agg j )?(\w)\)+ (\w)\)", when):
        values[relation] = values[relation].mean(AXES[index], keepdims=True) + np.zeros((N,) * 3)
    if "(zero-outside a p)" in when:
        values["a"] *= values["p"]
    if "(= x (size i))" in when:
        values["x"] = N
    np.testing.assert_allclose(evaluate(left, values), evaluate(right, values), atol=1e-12)


REWRITES = [
    ("({a} + {b}) @ {c}", "{a} @ {c} + {b} @ {c}"),
    ("({a} @ {b}) @ {c}", "{a} @ ({b} @ {c})"),
    ("({a} @ {b}).T - {c}", "-({c} - {b}.T @ {a}.T)"),
    ("{a} * ({b} - {c} / 3)", "{b} * {a} - {a} * {c} / 3"),
    ("np.tanh({a} + {b}) * {c}", "{c} * np.tanh(({b}.T + {a}.T)).T"),
    ("np.trace({a} @ {b}) * {c}", "{c} * ({a} * {b}.T).sum()"),
]


@settings(max_examples=30)
@given(st.randoms(use_true_random=True))
def test_rewritten_expressions_stay_equivalent_and_equivalent_ones_agree(rnd):
    def pair(depth):
        if not depth or rnd.random() < 0.3:
            return [rnd.choice("ABC")] * 2
        parts, forms = [pair(depth - 1) for _ in "abc"], rnd.sample(rnd.choice(REWRITES), 2)
        return [
            f"({form.format(**dict(zip('abc', operands, strict=True)))})"
            for form, *operands in zip(forms, *parts, strict=True)
        ]

    values = {name: np.random.default_rng(n).random((4, 4)) for n, name in enumerate("ABC")}
    arrays = {name: da.from_array(value, chunks=2) for name, value in values.items()}
    left, right = pair(2)
    for other in (right, right.replace("A", "B", 1)):
        same = sd.equivalent(*(eval(text, {"np": da, **arrays}) for text in (left, other)))
        assert same == np.allclose(
            *(eval(text, {"np": np, **values}) for text in (left, other)), rtol=1e-11, atol=1e-13
        )
        assert same or other != right


def test_equivalent_refuses_a_huge_expression():
    total = sum(da.random.random((3, 3)) for _ in range(30))
    with pytest.raises(ValueError, match="too large"):
        sd.equivalent(total**8, total**4 * total**4)


@pytest.mark.parametrize("seed", range(25))
def test_the_integer_program_matches_brute_force_despite_cycles(seed):
    rng, goals = random.Random(seed), [Goal("dense", n) for n in range(6)]
    options = {
        goal: [Option("loop", (), 30 + rng.random())]
        + [Option("loop", tuple(rng.sample(goals, rng.randint(1, 2))), 8 * rng.random()) for _ in range(2)]
        for goal in goals
    }
    choices = (
        greedy.in_order(dict(zip(goals, chosen, strict=True)), goals[:3])
        for chosen in itertools.product(*options.values())
    )
    best = min(greedy.price(choice) for choice in choices if choice)
    start = greedy.in_order({goal: offered[0] for goal, offered in options.items()}, goals[:3])
    assert greedy.price(ilp.solve(options, goals[:3], start, 30)) <= best * 1.04
