"""Random small functions of Python numbers, NumPy scalars and arrays, each compared with its traced form."""

import copy
import math
import random
import warnings
from collections import Counter

import dask
import dask.array as da
import numpy as np

import spores_dask as sd
from spores_dask.runtime.task import run_task

DTYPES = ("bool", "int8", "uint8", "int16", "uint32", "int64", "uint64", "float32", "float32", "float64")
INTEGERS = (0, 1, 2, 3, 5, 7, 1, 2, 3, 100, -1, -3, 300, 3_000_000, 2**63, 10**30)
FLOATS = (0.1, 0.5, 0.7, 2.0, 3.0, -1.5, 0.0, -0.0, 1e-60, 1e60)
OPERATORS = ("+", "-", "*", "+", "-", "*", "/", "//", "%")
OF_NUMBERS = (
    *("({n} ** {small})", "({n} << {small})", "({n} >> {small})", "({n} < {n})", "(-{n})", "abs({n})", "round({n})"),
    *("divmod({n}, {n})[1]", "math.floor({n})", "math.hypot({n}, 1)", "np.maximum({n}, {n})", "np.float32({n})"),
    *("({n} if isinstance({n}, int) else {n})", "({n} if isinstance({n}, float) else {n})"),
)
OF_ARRAYS = (
    *("({a} < {n})", "({n} >= {a})", "({a} == {n})", "({a} ** {small})", "({a} >> {small})", "({a} & {n})"),
    *("np.floor({a} / {n})", "np.maximum({a}, {n})", "da.minimum({n}, {a})", "np.logical_and({a}, {n})"),
    *("np.where({a} > {n}, {x}, {x})", "np.clip({a}, {n}, {n})", "{a}.clip({n})", "({a} * {a}.max())", "{a}[::-1]"),
    *("{a}.astype('float32')", "(np.arange(4, dtype='uint8') * {n})"),
)
CHANGES = (
    *("{v} {op}= {x}", "{v} {op}= {x}", "{v}[0] = {n}", "{v}[1:3] = {n}", "{v}[:2] {op}= {n}", "{v}[{a} > 1] = {n}"),
    *("{v}[::2] = {a}[:2]", "np.add({a}, {x}, out={v})", "{v}.reshape(2, 2)[0] = 1"),
)


class _Parts(dict):
    """Fills each field of a template anew."""

    def __init__(self, rng, numbers, arrays, depth):
        self.rng, self.numbers, self.arrays, self.depth = rng, numbers, arrays, depth

    def __missing__(self, field):
        rng, below = self.rng, _Parts(self.rng, self.numbers, self.arrays, self.depth - 1)
        field = rng.choice("an") if field == "x" else field
        if field in ("op", "small", "v"):
            return rng.choice({"op": OPERATORS, "small": ("k", "k", "2"), "v": self.arrays}[field])
        if self.depth <= 0 or rng.random() < 0.4:
            return rng.choice(self.arrays if field == "a" else self.numbers)
        binary = ("({a} {op} {x})", "({x} {op} {a})") if field == "a" else ("({n} {op} {n})",)
        return rng.choice(rng.choice((binary, OF_ARRAYS if field == "a" else OF_NUMBERS))).format_map(below)


def source(rng):
    numbers, arrays, lines = ["p", "q", "k"], ["a", "b"], []
    for name in ("r", "s", "t", "u")[: rng.randint(1, 4)]:
        parts = _Parts(rng, numbers, arrays, 2)
        if rng.random() < 0.25:
            lines.append(f"{name} = {parts['n']}")
            numbers.append(name)
        else:
            lines.append(f"{name} = {parts['a']}{rng.choice(('', '.copy()'))}")
            arrays.append(name)
        if len(arrays) > 2 and rng.random() < 0.4:
            change = rng.choice(CHANGES).replace("{v}", rng.choice(arrays if rng.random() < 0.1 else arrays[2:]))
            lines.append(change.format_map(_Parts(rng, numbers, arrays, 1)))
    lines.append(f"return {', '.join([*arrays[2:], *numbers[3:]])},")
    return "def f(a, b, p, q, k):\n    runs.append(1)\n" + "".join(f"    {line}\n" for line in lines)


def calls(rng, count):
    """Arguments of the same types, so that the later calls may reuse the first one's trace."""
    dtypes, kinds = rng.choices(DTYPES, k=2), rng.choices(("int", "int", "float", "float", rng.choice(DTYPES[1:])), k=2)
    is_lazy = rng.random() < 0.25
    for _ in range(count):
        a, b = (np.array(rng.choices((0, 0.1, 0.7, 1, 2, 3, 7, 100), k=4)).astype(dtype) for dtype in dtypes)
        a, b = (da.from_array(a, 2), da.from_array(b, 2)) if is_lazy else (a, b)
        numbers = (
            rng.choice(INTEGERS if kind == "int" else FLOATS)
            if kind in ("int", "float")
            else np.dtype(kind).type(rng.choice((1, 2, 3, 100)))
            for kind in kinds
        )
        yield a, a if rng.random() < 0.1 else b, *numbers, rng.choice((0, 1, 2, 3, 3, -1))


def _outcome(f, arguments):
    """The results, then the arrays as the caller has them afterwards."""
    arguments = copy.deepcopy(arguments)
    results = f(*arguments)
    tasks = (task for result in results if isinstance(result, da.Array) for task in dict(result.dask).values())
    is_planned = any(getattr(task, "func", None) is run_task for task in tasks)
    return [np.asarray(result) for result in dask.compute(*results, *arguments[:2], scheduler="sync")], is_planned


def compare(seed, rtol=0.0):
    """Counts how each call went. A difference raises, and so does a refusal."""
    rng, counts = random.Random(seed), Counter()
    text, names = source(rng), {"np": np, "da": da, "math": math, "runs": [], "__name__": "random_f"}
    exec(text, names)
    traced = sd.function(names["f"])
    for arguments in calls(rng, 3):
        context = f"seed {seed}\n{text}{[arg.compute() if isinstance(arg, da.Array) else arg for arg in arguments]}"
        with warnings.catch_warnings(action="always", record=True) as caught, np.errstate(all="ignore"):
            try:
                expected = _outcome(names["f"], arguments)[0]
            except (ArithmeticError, ValueError, TypeError, AttributeError, NotImplementedError) as error:
                expected = error
            runs = len(names["runs"])
            try:
                got, is_planned = _outcome(traced, arguments)
            except Exception as error:
                assert isinstance(expected, Exception), f"{error!r} {context}"
                counts["both raise"] += 1
                continue
        if isinstance(expected, Exception):
            # NumPy cannot write a Dask array into its own.
            assert isinstance(expected, NotImplementedError), f"no {expected!r} {context}"
            continue
        for value, right in zip(got, expected, strict=True):
            assert (value.dtype, value.shape) == (right.dtype, right.shape), f"{value!r} is not {right!r} {context}"
            if rtol and right.dtype.kind in "fc":
                np.testing.assert_allclose(value, right, rtol=rtol, atol=rtol, err_msg=context)
            else:
                np.testing.assert_array_equal(value, right, err_msg=context)
        counts.update({"equal": 1, "reused": len(names["runs"]) == runs, "planned": is_planned})
        counts["as written"] += any("runs as written" in str(warning.message) for warning in caught)
    return counts
