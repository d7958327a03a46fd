"""Random NumPy and SciPy programs with writes, views, branches and draws, each compared with its decorated form.

`python -m tests.random_functions COUNT FIRST` runs more of them.
"""

import copy
import random
import sys
import types
import warnings
from collections import Counter

import dask
import numpy as np
import scipy.sparse
import scipy.special

import spores_dask as sd
from spores_dask.execute import journal

N = 4
# A is a matrix, v a vector, S a sparse matrix and n a number. In capitals or not, T is the name of one to write to.
FORMS = {
    "A": (
        *("({A} {op} {A})", "({A} {op} {n})", "({n} - {A})", "({A} @ {A})", "{A}.T", "{A}[::-1]", "({A} * {v})"),
        *("np.tanh({A})", "np.maximum({A}, {n})", "np.where({A} > {n}, {A}, 0)", "np.outer({v}, {v})", "{A}.copy()"),
        *("({S} @ {A})", "({A} @ {S})", "{S}.toarray()", "np.asarray({S} - {A})", "{A}[rng.permutation(N)]"),
        *("rng.random((N, N))", "np.cumsum({A}, 0)", "{A}.reshape(2, -1).reshape(N, N)", "np.asarray({A})"),
        *("softmax({A}, axis=1)", "({A} / ({A} * {A}).sum(1, keepdims=True))", "self.B", "np.zeros_like({A})"),
        *("{A}.astype('f4').astype(float)", "np.diag({v})", "({A} if {n} > 1 else {A})", "np.sort({A})", "shared"),
    ),
    "v": (
        *("({v} {op} {v})", "({v} {op} {n})", "({A} @ {v})", "({S} @ {v})", "{S}.T.dot({v})", "{A}[1]", "{A}[:, 2]"),
        *("{A}.sum(axis=0)", "{A}.max(1)", "np.asarray({S}.sum(1)).ravel()", "{A}.ravel()[:N]", "np.exp(-abs({v}))"),
        *("{v}[::-1]", "np.random.rand(N)", "{S}.diagonal()", "np.einsum('ij,ij->i', {A}, {A})", "({v} > {n}) * 1.0"),
        *("{A}[np.arange(N), rng.integers(N, size=N)]", "np.log({v})", "logsumexp({A}, axis=0)", "({v} @ {S})"),
    ),
    "S": (
        *("({S} * {n})", "({S} + {S})", "({S} * {S})", "({S} @ {S})", "{S}.T", "{S}.multiply({A}).tocsr()"),
        *("{S}.power(2)", "abs({S})", "{S}.copy()", "(sp.diags_array({v}) @ {S})", "({S} + sp.eye_array(N))"),
        *("{S}.tocsr()", "sp.csr_array({A})", "sp.hstack([{S}, {S}]).tocsr()[:, 2:6]", "self.X"),
    ),
    "n": (
        *("{A}.sum()", "{v}.mean()", "({v} @ {v})", "{S}.sum()", "{A}[0, 1]", "np.linalg.norm({A})", "{S}.nnz"),
        *("rng.random()", "float({v}[0])", "len({v})", "({n} * {n})", "np.trace({A})", "0", "2", "0.5"),
    ),
}
STATEMENTS = (
    *("{TA} {op}= {A}", "{TA} {op}= {v}", "{Tv} {op}= {n}", "{Tv} {op}= {v}", "{TA}[0] = {v}", "{TA}[:, 1] *= {n}"),
    *("{TA}[{A} > {n}] = {n}", "{Tv}[1:3] = {n}", "{TA}.T[2] = {v}", "np.add({A}, {n}, out={TA})", "{Tv}.sort()"),
    *("np.fill_diagonal({TA}, {n})", "np.add.at({TA}, rng.integers(N, size=N), {A})", "{TS}.data *= 2", "{TS} *= 0.5"),
    *("Y = {TS}; Y.data = np.tanh(Y.data)", "self.B = {A}", "self.B[1] = {v}", "log.append({v})"),
    *("shared[2] = {v}", "np.asarray({TA})[3] = {n}", "if {n} > 1: {Tv} += 1", "for row in {TA}: row -= {n}"),
    "for _ in range(3): {Tv} = np.tanh({S} @ {v})",
)


class _Parts(dict):
    """Fills each field of a template anew."""

    def __init__(self, rng, names, depth):
        self.rng, self.names, self.depth = rng, names, depth

    def __missing__(self, field):
        if field == "op":
            return self.rng.choice("+-*+-*/")
        if field[0] == "T" or self.depth <= 0 or self.rng.random() < 0.3:
            return self.rng.choice(self.names[field[-1]])
        return self.rng.choice(FORMS[field]).format_map(_Parts(self.rng, self.names, self.depth - 1))


def source(rng):
    names, lines = {"A": ["A", "B"], "v": ["v"], "S": ["S"], "n": ["n"]}, []
    for at in range(rng.randint(2, 7)):
        if rng.random() < 0.35:
            lines.append(rng.choice(STATEMENTS).format_map(_Parts(rng, names, 1)))
        else:
            kind = rng.choice("AAAvvSn")
            lines.append(f"{kind}{at} = {rng.choice(FORMS[kind]).format_map(_Parts(rng, names, rng.randint(0, 2)))}")
            names[kind].append(f"{kind}{at}")
    results = [name for group in names.values() for name in group if rng.random() < 0.7]
    return "def f(self, A, B, v, S, n):\n" + "".join(f"    {x}\n" for x in (*lines, f"return [{', '.join(results)}]"))


def _outcomes(text, seed, decorate):
    """For each of two calls, the error or the results, and all that the function could have changed."""
    rng, kind = np.random.default_rng(seed), random.Random(seed).choice(["csr_array", "csr_matrix", "csc_array"])
    A, B, C, D, E = rng.normal(size=(5, N, N)).copy()
    S, X = (getattr(scipy.sparse, kind)(values * (values > 0)) for values in (C, D))
    # Some arrays have two names.
    owner = types.SimpleNamespace(B=A if seed % 5 == 0 else E, X=S if seed % 7 == 0 else X)
    args = owner, A, A.T if seed % 11 == 0 else B, B[0] if seed % 3 == 0 else rng.normal(size=N), S, 1.5
    names = {"np": np, "sp": scipy.sparse, "N": N, "rng": rng, "log": [], "shared": B if seed % 2 else E.copy()}
    names |= {"softmax": scipy.special.softmax, "logsumexp": scipy.special.logsumexp, "__name__": "random_f"}
    exec(text, names)
    np.random.seed(seed)
    f, outcomes = decorate(names["f"]), []
    for _ in range(2):
        try:
            results = f(*args)
        except (ArithmeticError, ValueError, TypeError, AttributeError, IndexError) as error:
            results = [type(error).__name__]
        values = [*results, *args[1:], *vars(owner).values(), *names["log"], names["shared"], rng.random()]
        arrays = [value.data if scipy.sparse.issparse(value) else value for value in values]
        shares = [np.shares_memory(a, b) for a in arrays[: len(results)] for b in arrays if np.ndim(a) and np.ndim(b)]
        outcomes += [*copy.deepcopy([(type(value), value) for value in values]), (list, shares)]
    return outcomes


def compare(seed):
    """Counts the plans that ran. A difference raises."""
    text = source(random.Random(seed))
    with warnings.catch_warnings(action="ignore"), journal.recording() as plans:
        expected, found = _outcomes(text, seed, lambda f: f), _outcomes(text, seed, sd.function)
    assert len(found) == len(expected), f"seed {seed}\n{text}{found[0]}"
    for at, ((kind, value), (right_kind, right)) in enumerate(zip(found, expected, strict=True)):
        context = f"value {at} of seed {seed}\n{text}"
        assert kind is right_kind, f"{kind} is not {right_kind}: {context}"
        if scipy.sparse.issparse(right):
            value, right = value.toarray(), right.toarray()
        if kind in (str, list):
            assert value == right, context
        else:
            np.testing.assert_allclose(value, right, 1e-5, 1e-7, err_msg=context, strict=True)
    return Counter(programs=1, planned=bool(plans), raised=expected[0][0] is str)


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:])
    with dask.config.set({"spores.strict": True, "spores.dense": "always", "spores.kernels": "never"}):
        total = Counter()
        for seed in range(first, first + count):
            try:
                total += compare(seed)
            except Exception as error:
                print(type(error).__name__, str(error)[:900], f"(seed {seed})", flush=True)
        print(total)
