"""Programs with slices, masks and joins, as tutorials spell them, each with an answer by hand in SciPy.

    python -m tests.catalog.tutorials [NAME...]

runs each in a process of its own, at a size where a dense intermediate is impossible, within 60 s and 6 GB.
In a program, `o.X` is a Dask array and `o.x` the same data in memory.
"""

import resource
import subprocess
import sys
from types import SimpleNamespace

import dask.array as da
import numpy as np
import scipy.sparse as sp
import scipy.special

import spores_dask as sd

RANK, CLASSES = 8, 5
PROGRAMS = {}


def operands(m, n, entries):
    rng = np.random.default_rng(0)
    x = sp.csr_array(
        (rng.integers(1, 6, entries) * 1.0, (np.arange(entries) % m, rng.integers(0, n - 3, entries))), (m, n)
    )
    i = np.arange(entries) % n
    a = sp.csr_array((np.ones(entries), (i, (i + rng.integers(1, 40, entries)) % n)), (n, n))
    data = {
        "x": x,
        "a": ((a + a.T) > 0) * 1.0,
        "u": rng.random((m, RANK)),
        "v": rng.random((n, RANK)),
        "w": rng.random(n) - 0.5,
        "y": (rng.random(m) > 0.5) * 1.0,
        "z": rng.integers(0, CLASSES, m),
        "g": rng.integers(0, n // 50, n),
    }
    chunks = {m: m // 4 + 1, n: n // 2 + 1}
    arrays = {
        name.upper(): sd.asarray(array, tuple(chunks.get(k, k) for k in array.shape)) for name, array in data.items()
    }
    picks = {"users": rng.integers(0, m, m // 10), "items": rng.integers(0, n, m // 10), "order": rng.permutation(m)}
    return SimpleNamespace(m=m, n=n, **data, **arrays, **picks)


def program(by_hand):
    def add(function):
        PROGRAMS[function.__name__] = function, by_hand
        return function

    return add


def predicted(o):
    """At X's entries."""
    entries = o.x.tocoo()
    return (o.u[entries.row] * o.v[entries.col]).sum(1)


def deviations(x):
    return np.sqrt((x * x).mean(0) - x.mean(0) ** 2)


@program(lambda o: (o.u[o.users] * o.v[o.items]).sum(1))
def held_out_pairs(o):
    return (o.U @ o.V.T).vindex[o.users, o.items]


@program(lambda o: (o.x[o.order[: o.m // 5]] @ o.w) - o.x.mean(0) @ o.w)
def split_after_centring(o):
    centred = o.X - o.X.mean(axis=0)
    return centred[o.order[: o.m // 5]] @ o.W


@program(lambda o: np.abs(o.x.data - predicted(o)).mean())
def mean_absolute_error(o):
    rated = o.X != 0
    return abs(o.X[rated] - (o.U @ o.V.T)[rated]).mean()


def _scaled(o):
    scale = deviations(o.x)
    scale[scale == 0] = 1
    return o.x @ (o.v / scale[:, None]) - (o.x.mean(0) / scale) @ o.v


@program(_scaled)
def scaler_with_constant_columns(o):
    scale = o.X.std(axis=0)
    scale[scale == 0] = 1
    return ((o.X - o.X.mean(axis=0)) / scale) @ o.V


@program(lambda o: (sp.triu(o.a, 1) @ sp.triu(o.a, 1)).multiply(sp.triu(o.a, 1)).sum())
def triangles_once_each(o):
    upper = da.triu(o.A, k=1)
    return ((upper @ upper) * upper).sum()


def _modularity(o):
    members = sp.csr_array((np.ones(o.n), (np.arange(o.n), o.g)))
    return (
        (members.T @ o.a @ members).diagonal().sum() - ((members.T @ o.a.sum(1)) ** 2).sum() / o.a.sum()
    ) / o.a.sum()


@program(_modularity)
def modularity(o):
    degrees, total = o.A.sum(axis=1), o.A.sum()
    return ((o.A - da.outer(degrees, degrees) / total) * (o.G[:, None] == o.G)).sum() / total


def _with_intercept(o):
    residual = 0.3 + o.x @ o.w - o.y
    return np.append(residual.sum(), o.x.T @ residual)


@program(_with_intercept)
def intercept_first(o):
    design = da.hstack([da.ones((o.m, 1), chunks=(o.X.chunks[0], 1)), o.X])
    return design.T @ (design @ np.append(0.3, o.w) - o.Y)


@program(lambda o: (o.x @ o.w - o.x.mean(0) @ o.w) + o.u.sum(1))
def feature_blocks(o):
    features = da.concatenate([o.X - o.X.mean(axis=0), o.U], axis=1)
    return features @ np.append(o.w, np.ones(RANK))


@program(lambda o: np.sqrt((o.x.data**2).sum() - 2 * o.x.data @ predicted(o) + ((o.u.T @ o.u) * (o.v.T @ o.v)).sum()))
def norm_of_ravel(o):
    error = (o.X - o.U @ o.V.T).ravel()
    return da.sqrt(error @ error)


@program(lambda o: np.stack([o.x[o.z == c].mean(0) for c in range(CLASSES)]) @ o.v)
def class_means(o):
    return da.stack([o.X[c == o.Z].mean(axis=0) for c in range(CLASSES)]) @ o.V


@program(lambda o: (o.x * o.x).sum() - 2 * (o.x @ o.v)[np.arange(o.m), o.z].sum() + (o.v**2).sum(0)[o.z].sum())
def inertia(o):
    centres = o.V.T[:CLASSES]
    return ((o.X - centres[o.Z]) ** 2).sum()


@program(lambda o: -scipy.special.log_softmax(o.x @ o.v, axis=1)[np.arange(o.m), o.z].mean())
def cross_entropy(o):
    logits = o.X @ o.V
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - da.log(da.exp(shifted).sum(axis=1, keepdims=True))
    return -log_p.vindex[np.arange(o.m), o.z].mean()


def _unseen(o):
    scores = o.v @ o.u[42]
    scores[o.x[[42]].indices] = -np.inf
    return np.argsort(-scores)[:10]


@program(_unseen)
def one_users_recommendations(o):
    scores = o.U @ o.V.T
    scores[o.X > 0] = -np.inf
    return scores[42].argtopk(10)


@program(lambda o: (o.x[:, 100:200:2].T @ o.x[:, 100:200:2]).toarray() / o.m - np.outer(*[o.x.mean(0)[100:200:2]] * 2))
def corner_of_covariance(o):
    centred = o.X - o.X.mean(axis=0)
    return (centred.T @ centred / o.m)[100:200:2, 100:200:2]


def _filtered(o):
    kept = o.x[o.x.sum(1) > 14]
    return kept[:, (o.x > 0).sum(0) >= 3].mean(1).sum()


@program(_filtered)
def filter_cells_and_genes(o):
    counts = o.X[o.X.sum(axis=1) > 14]
    return counts[:, (o.X > 0).sum(axis=0) >= 3].mean(axis=1).sum()


def _ridge(o):
    projected = o.x @ o.v
    return np.linalg.solve(projected.T @ projected + np.eye(RANK), projected.T @ o.y)


@program(_ridge)
def ridge_by_cholesky(o):
    projected = o.X @ o.V
    lower = da.linalg.cholesky(projected.T @ projected + da.eye(RANK), lower=True)
    return da.linalg.solve_triangular(lower.T, da.linalg.solve_triangular(lower, projected.T @ o.Y, lower=True))


@program(lambda o: ((o.u[1:] - o.u[:-1]) @ (o.v.T @ o.v) * (o.u[1:] - o.u[:-1])).sum())
def smoothness_in_time(o):
    fitted = o.U @ o.V.T
    return ((fitted[1:] - fitted[:-1]) ** 2).sum()


@program(lambda o: np.log(scipy.special.expit((o.u[o.users] * (o.v[o.items] - o.v[o.items[::-1]])).sum(1))).sum())
def pairwise_ranking_loss(o):
    scores = o.U @ o.V.T
    return da.log(1 / (1 + da.exp(scores.vindex[o.users, o.items[::-1]] - scores.vindex[o.users, o.items]))).sum()


@program(lambda o: np.append(o.x @ o.w + o.u @ (o.v.T @ o.w), o.a @ o.w))
def block_matrix(o):
    return da.block([[o.X + o.U @ o.V.T], [o.A]]) @ o.W


@program(lambda o: (o.x[:, 1:] @ o.w[1:] + 1) - o.u @ (o.v[1:].T @ o.w[1:]))
def overwritten_column(o):
    residual = o.X - o.U @ o.V.T
    residual[:, 0] = 1 / o.w[0]
    return residual @ o.W


def compare(got, wanted):
    got = got.todense() if hasattr(got, "todense") else got
    np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9 * np.abs(wanted).max())


def check(name, o):
    written, by_hand = PROGRAMS[name]
    compare(sd.compute(written(o))[0], np.asarray(by_hand(o)))


def outcome(name):
    command = [sys.executable, "-m", __spec__.name, "--inside", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return "too slow"
    return "right" if done.returncode == 0 else (done.stderr.strip().splitlines() or ["killed"])[-1][:100]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
        sys.exit(check(sys.argv[2], operands(200_000, 100_000, 1_000_000)))
    right = 0
    for name in (names := sys.argv[1:] or PROGRAMS):
        print(f"{name:30}", said := outcome(name), flush=True)
        right += said == "right"
    print(f"{right} of {len(names)} right")
    sys.exit(right < len(names))
