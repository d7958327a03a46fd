"""Seeded random losses, each one source for NumPy, Dask and JAX.

`python -m tests.random_losses COUNT FIRST` compares that many with JAX, to first and second order.
"""

import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import scipy.special

import spores_dask as sd

from .helpers import as_if_large, dense, optimized, to_dask

M, N, K = 13, 11, 3
# Each takes matrices a and b of M x N, and gives another, of values that stay moderate.
MATRICES = """
a + b; a - 2 * b; a * b; -a / 3; a / (1 + b**2); a**2; a**3 / 5; (1 + a**2) ** -0.7; (1 + a**2) ** xp.tanh(b); X * a
(X != 0) * (a - X); X / (1 + a**2); X * xp.log(1 + a**2); xp.sqrt(X * (1 + a**2)); xp.where(X > 2, a, b)
xp.where(X != 0, xp.log(X * (1 + a**2) + (X == 0)), 0); xp.where(a > 0.1, b, 0); xp.maximum(a, b / 3)
xp.minimum(a, 0.3); xp.clip(a, -0.4, 0.6); abs(a - 0.05); xp.fmax(a, b / 3); xp.fmin(a, 0.2); xp.floor(a + 0.31) * b
xp.sign(a + 0.07) * b; xp.exp(xp.tanh(a)); xp.expm1(xp.sin(a)); xp.exp2(xp.cos(a)); xp.log1p(a**2); xp.log2(1 + a**2)
xp.log10(2 + xp.sin(a)); xp.arctan(a); xp.arcsinh(a); xp.arcsin(xp.tanh(a) / 2); xp.arccos(xp.sin(a) / 2)
xp.arccosh(2 + a**2); xp.cbrt(1 + a**2); xp.arctanh(xp.sin(a) / 2); xp.tan(xp.sin(a)); xp.sinh(xp.sin(a))
xp.cosh(xp.cos(a)); xp.hypot(a, 1 + b**2); xp.arctan2(a, 1 + b**2); xp.logaddexp(a, b); xp.logaddexp2(0, a)
xp.square(a); xp.reciprocal(1 + a**2); (a + 0.013) % 0.7; sp.expit(a); sp.erf(a); sp.erfc(a); sp.ndtr(a)
sp.xlogy(X, 1 + a**2); sp.xlog1py(b, a**2); sp.gammaln(1 + a**2); sp.digamma(1 + a**2); sp.logit(0.5 + xp.sin(a) / 3)
sp.entr(1 + xp.sin(a) / 2); sp.log_ndtr(xp.sin(a)); a - a.mean(axis=0); a * b.sum(axis=1, keepdims=True) / N
a - b.max(axis=1, keepdims=True); a + b.min(axis=0); a * b.max(); a / xp.sqrt(1 + b.var(axis=0)); a * (b + D).std()
a * xp.cos(b).prod(axis=0); a * xp.nanmean(b); a - xp.nanmax(b, axis=0)
a / xp.linalg.norm(b + D, axis=1, keepdims=True); a * (1 + X * xp.sin(b) / 5).prod(axis=1, keepdims=True) / 9
a @ V @ V.T / 9; U @ (U.T @ a) / 9; a @ b.T @ D / 99; xp.einsum("ik,ij,jk->i", U, a, V)[:, None] * b / 9
xp.outer(a @ v, u @ b) / 30; a * xp.trace(U.T @ b @ V) / 30; xp.diag(xp.diag(U @ U.T)) @ a; a * s; a + u[:, None] * v
a[rows]; a[:, columns]; a[::-1]; a + b[3]; a * b[2, 4]; U[rows] @ V.T * a; xp.take(a, columns, axis=1); a + v[columns]
xp.concatenate([a[:5], b[5:]]); xp.concatenate([b[:, 2:], U[:, :2]], axis=1); xp.stack([a, b]).max(axis=0)
xp.tril(a) + b; a.reshape(-1).reshape(M, N); a * b[X > 0].mean(); a * b[kept].sum(axis=0) / 9
(labels[:, None] == labels) @ a / 4; a * points(b, rows, rows % N)[:, None]
a * best(b + D, 3).sum(axis=1, keepdims=True); a * best(b + D, 1); assigned(a, 2, 0.5); assigned(a, (slice(None), 3), u)
assigned(a, slice(2, 9, 3), b[:3]); xp.broadcast_to(v, (M, N)) * a; a.astype(float).T.T
U @ xp.linalg.solve(gram, V.T) * a; U @ xp.linalg.inv(gram) @ (b.T @ U).T / 9; U @ cholesky(gram) @ V.T + a
a * xp.linalg.solve(gram + xp.outer(V[0], V[1]) / 9, U.T @ u).sum(); U @ triangular(gram, V.T) + a
a + xp.linalg.solve(xp.einsum("ij,jk,jl->ikl", X, V, V) + xp.eye(K), (b @ V)[:, :, None])[:, :, 0] @ V.T
"""
STARTS = "U @ V.T; X - U @ V.T; X * (U @ V.T); u[:, None] + v; X * v; A / 2; S * D / 3; S - U @ V.T"
ENDS = "a.sum(); (a**2).mean(); (X * a).sum(); (a * D).sum() * s; a.max(); a.var(); xp.logaddexp(0, a @ v).mean()"
SHAPES = {"U": (M, K), "V": (N, K), "u": (M,), "v": (N,), "A": (M, N), "s": (), "S": (M, N)}


def choices(text):
    return [choice.strip() for line in text.strip().splitlines() for choice in line.split(";")]


def _assigned(a, index, value):
    a = a.copy()
    a[index] = value
    return a


NUMPY = {
    "xp": np,
    "sp": scipy.special,
    "points": lambda a, i, j: a[i, j],
    "best": lambda a, k: np.sort(a)[:, ::-1][:, :k],
    "cholesky": np.linalg.cholesky,
    "triangular": lambda a, b: np.linalg.solve(np.tril(a), b),
    "assigned": _assigned,
}
DASK = NUMPY | {
    "xp": da,
    "points": lambda a, i, j: a.vindex[i, j],
    "best": lambda a, k: a.topk(k, axis=1),
    "cholesky": lambda a: da.linalg.cholesky(a, lower=True),
    "triangular": lambda a, b: da.linalg.solve_triangular(a, b, lower=True),
}


def random_loss(seed, only=None):
    """`only` is one of the matrices, which is then the only step."""
    random = np.random.default_rng(seed)
    pattern = random.random((2, M, N)) < 0.3
    pattern[:, 4] = pattern[:, :, 7] = False
    values = {name: np.asarray(random.uniform(-1, 1, shape)) for name, shape in SHAPES.items()}
    values["S"] = np.where(pattern[1], values["S"], 0)  # a -0 would be stored
    data = {"X": random.integers(1, 5, (M, N)) * pattern[0] * 1.0, "D": random.uniform(-1, 1, (M, N))}
    indices = {"rows": random.integers(M, size=M), "columns": random.integers(N, size=N)}
    indices |= {"labels": random.integers(3, size=M), "kept": np.arange(M) % 3 > 0}
    lines = [f"{name} = {random.choice(choices(STARTS))}" for name in "ab"]
    lines += [
        f"a, b = {only or random.choice(choices(MATRICES))}, a" for _ in range(1 if only else random.integers(1, 4))
    ]
    source = "\n".join(["gram = U.T @ U + xp.eye(K)", *lines, f"loss = {random.choice(choices(ENDS))}"])
    direction = {
        name: np.asarray(random.uniform(-1, 1, np.shape(value)) * (value != 0)) for name, value in values.items()
    }

    def loss(parameters, data, words):
        exec(source, names := {"M": M, "N": N, "K": K, **words, **indices, **data, **parameters})
        return names["loss"]

    rows = int(random.choice([4, 7, M]))

    def lazy(arrays):
        chunks = {name: (rows, -1)[: array.ndim] for name, array in arrays.items()}
        return {
            name: to_dask(array, chunks[name], "coo" if name in "XS" else "numpy") for name, array in arrays.items()
        }

    return SimpleNamespace(source=source, loss=loss, values=values, data=data, direction=direction, lazy=lazy)


def along(gradient, direction):
    return sum((gradient[name] * direction[name]).sum() for name in direction)


def derived(case, seed):
    """The value, the gradient and the Hessian's product with the direction, by our own tasks."""
    values, data, direction = map(case.lazy, (case.values, case.data, case.direction))
    machine = nullcontext() if seed % 3 == 0 else as_if_large("always" if seed % 30 == 1 else "never", time_budget=0.3)
    with machine, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The gradient by|Planning used up")
        value, first = sd.value_and_grad(case.loss)(values, data, DASK)
        second = sd.grad(lambda at: along(sd.grad(case.loss)(at, data, DASK), direction))(values)
        found = [dict(zip(grads, optimized(*grads.values()), strict=True)) for grads in (first, second)]
        return float(dense(sd.compute(value)[0])), *found


def assert_agrees_with_differences(seed, only=None):
    case = random_loss(seed, only)
    value, first, second = derived(case, seed)

    def at(step):
        return case.loss({k: value + step * case.direction[k] for k, value in case.values.items()}, case.data, NUMPY)

    scale = 1 + abs(value)
    np.testing.assert_allclose(value, at(0), 1e-9, 1e-12, err_msg=case.source)
    slope, curvature = (at(1e-6) - at(-1e-6)) / 2e-6, (at(3e-5) - 2 * at(0) + at(-3e-5)) / 9e-10
    np.testing.assert_allclose(along(first, case.direction), slope, 1e-6, 1e-7 * scale, err_msg=case.source)
    np.testing.assert_allclose(along(second, case.direction), curvature, 1e-4, 1e-4 * scale, err_msg=case.source)
    assert not first["S"][case.values["S"] == 0].any()


def _against_jax(seed):
    import jax
    import jax.numpy as jnp
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)
    words = NUMPY | {
        "xp": jnp,
        "sp": jax.scipy.special,
        "best": lambda a, k: jax.lax.top_k(a, k)[0],
        "cholesky": jnp.linalg.cholesky,
        "triangular": lambda a, b: jnp.linalg.solve(jnp.tril(a), b),
        "assigned": lambda a, index, value: jnp.asarray(a).at[index].set(value),
    }
    case = random_loss(seed)
    values = {name: jnp.asarray(value) for name, value in case.values.items()}
    by_jax = jax.jvp(jax.grad(lambda at: case.loss(at, case.data, words)), (values,), (case.direction,))
    if not all(np.isfinite(array).all() for side in by_jax for array in side.values()):
        assert_agrees_with_differences(seed)
        return "JAX gives NaN, and differences agree"
    for found, right in zip(derived(case, seed)[1:], by_jax, strict=True):
        scale = max(1, *(abs(array).max() for array in right.values()))
        for name, derivative in found.items():
            expected = right[name] * (case.values[name] != 0)
            np.testing.assert_allclose(derivative, expected, 1e-7, 1e-9 * scale, err_msg=f"{name}\n{case.source}")
    return "agrees"


if __name__ == "__main__":
    dask.config.set({"spores.strict": True})
    (count, first), outcomes = map(int, sys.argv[1:]), Counter()
    for seed in range(first, first + count):
        try:
            outcomes[_against_jax(seed)] += 1
        except Exception as error:
            outcomes["fault"] += 1
            print(f"seed {seed}: {error!r:.500}\n{random_loss(seed).source}", flush=True)
    print(dict(outcomes))
    sys.exit("fault" in outcomes)
