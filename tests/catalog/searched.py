"""Programs from several fields, which each need one part of the search."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import spores_dask as sd


class Case(NamedTuple):
    text: str  # a list of arrays
    # The shape of each operand, in which n and m are long. A float is the entries in a row, and makes it sparse.
    # `B*12` is a list of twelve.
    shapes: dict[str, tuple]


def operands(case, n):
    """The same data for NumPy and SciPy, and as Dask arrays."""
    rng, data, arrays = np.random.default_rng(0), {}, {}

    def draw(shape):
        sizes = tuple({"n": n, "m": n // 2}.get(size, size) for size in shape if not isinstance(size, float))
        if isinstance(shape[-1], float):
            return scipy.sparse.random_array(sizes, density=shape[-1] / sizes[1], rng=rng, format="csr")
        return rng.random(sizes)

    def as_dask(value):
        return sd.asarray(value, (max(n // 4, 500), *value.shape[1:])).persist()

    for key, shape in case.shapes.items():
        name, _, count = key.partition("*")
        data[name] = [draw(shape) for _ in range(int(count))] if count else draw(shape)
        arrays[name] = list(map(as_dask, data[name])) if count else as_dask(data[name])
    return data, arrays


def as_written(case, values):
    return eval(case.text, {"np": np, **values})


# A value pays only if several of its users take it together.
FOR_THE_INTEGER_PROGRAM = {
    "regression: 12 normal equations": Case("[D.T @ (D @ b) for b in B]", {"D": ("n", 100), "B*12": (100, 20)}),
    "text: 40 sparse Gram products": Case("[N.T @ (N @ b) for b in B]", {"N": ("n", 300, 6.0), "B*40": (300, 20)}),
    "graph networks: 16 heads": Case(
        "[np.maximum(A @ (V @ w), 0).sum(axis=0) for w in W]", {"A": ("m", "m", 30.0), "V": ("m", 64), "W*16": (64, 16)}
    ),
    "mechanics: 12 reduced loads": Case(
        "[P.T @ (K @ (P @ q)) for q in Q]", {"K": ("n", "n", 9.0), "P": ("n", 40), "Q*12": (40, 10)}
    ),
    "finance: 20 portfolios' exposures": Case(
        "[F.T @ (p[:, None] * (R @ w)) for w in W]", {"F": ("n", 30), "p": ("n",), "R": ("n", 80), "W*20": (80, 5)}
    ),
    "imaging: 24 blurred, sampled frames": Case(
        "[S @ (H @ (E @ c)) for c in C]",
        {"S": (400, "n", 2000.0), "H": ("n", "n", 9.0), "E": ("n", 32), "C*24": (32, 4)},
    ),
    "recommenders: 16 user segments": Case(
        "[np.maximum(X @ (V @ t), 0).mean(axis=0) for t in T]", {"X": ("n", "m", 20.0), "V": ("m", 32), "T*16": (32, 8)}
    ),
}

# Products with one matrix are taken at once.
FOR_WIDE_PRODUCTS = {
    "text: 8 topic scores": Case("[X @ v for v in V]", {"X": ("n", 20_000, 40.0), "V*8": (20_000,)}),
    "statistics: 8 responses' moments": Case("[D.T @ y for y in Y]", {"D": ("n", 200), "Y*8": ("n",)}),
    "genomics: 6 traits' associations": Case("[y @ G for y in Y]", {"G": (10_000, 4000), "Y*6": (10_000,)}),
    "networks: 4 personalized ranks": Case(
        "[0.85 * (A.T @ r) + 0.15 * s for r, s in zip(R, S)]", {"A": ("m", "m", 60.0), "R*4": ("m",), "S*4": ("m",)}
    ),
    "regression: 3 Hessian products": Case(
        "[X.T @ (w * (X @ v)) for v in V]", {"X": ("n", 20_000, 40.0), "w": ("n",), "V*3": (20_000,)}
    ),
    "language models: queries, keys and values": Case("[D @ w for w in W]", {"D": ("m", 256), "W*3": (256, 16)}),
}

# The best form is no sum of products, so no seed has it.
FOR_SATURATION = {
    "graph networks: a convolution": Case(
        "[((A + np.diag(w)) / np.sqrt(np.outer(A.sum(1) + w, A.sum(1) + w))) @ F @ S]",
        {"A": ("m", "m", 10.0), "w": ("m",), "F": ("m", 8), "S": (8, 8)},
    ),
    "signals: a polynomial filter": Case(
        "[A @ (F @ W[0]) + A @ (A @ (F @ W[1])) + A @ (A @ (A @ (F @ W[2])))]",
        {"A": ("m", "m", 30.0), "F": ("m", 16), "W*3": (16, 16)},
    ),
    "language models: three adapters": Case(
        "[X @ W + X @ A[0] @ B[0] + X @ A[1] @ B[1] + X @ A[2] @ B[2]]",
        {"X": ("m", 128), "W": (128, 128), "A*3": (128, 32), "B*3": (32, 128)},
    ),
    "statistics: a quadratic discriminant": Case(
        "[((X @ P[0]) * X).sum(axis=1) - ((X @ P[1]) * X).sum(axis=1)]", {"X": ("m", 256), "P*2": (256, 256)}
    ),
    "text: an ensemble of four classifiers": Case(
        "[sum(X @ w for w in W) / 4]", {"X": ("n", 5000, 40.0), "W*4": (5000, 20)}
    ),
    "regression: a gradient of three losses": Case(
        "[D.T @ R[0] + D.T @ (w[:, None] * R[1]) - D.T @ R[2]]", {"D": ("n", 200), "w": ("n",), "R*3": ("n", 10)}
    ),
    "control: a covariance's prediction": Case(
        "[F @ P @ F.T + F @ Q @ F.T]", {"F": (1000, 1000), "P": (1000, 1000), "Q": (1000, 1000)}
    ),
    "mechanics: Rayleigh damping": Case(
        "[f - M @ a - 0.1 * (M @ v) - K @ u - 0.01 * (K @ v)]",
        {"K": ("m", "m", 80.0), "M": ("m", "m", 80.0), "u": ("m",), "v": ("m",), "a": ("m",), "f": ("m",)},
    ),
    "genomics: a mixed model's variance": Case(
        "[(G @ (a[:, None] * G.T) + G @ (b[:, None] * G.T)) @ Y]",
        {"G": (1500, 2000), "a": (2000,), "b": (2000,), "Y": (1500, 20)},
    ),
}

# One pass for each edge of a path, where all pairs of nodes were written.
FOR_CHAINS = {
    "networks: the most reliable two hops": Case(
        "[((A[:, :, None] * A[None]).max(axis=1) * v).max(axis=1)]", {"A": (1000, 1000, 10.0), "v": (1000,)}
    ),
    "routing: the nearest depot in two legs": Case(
        "[((D[:, :, None] + D[None]).min(axis=1) + v).min(axis=1)]", {"D": (500, 500), "v": (500,)}
    ),
    "transport: the widest two links": Case(
        "[np.minimum(np.minimum(D[:, :, None], D[None]).max(axis=1), v).max(axis=1)]", {"D": (500, 500), "v": (500,)}
    ),
}
