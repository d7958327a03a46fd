"""Random expression DAGs over every lifted operation, each built on Dask arrays and on NumPy's."""

from typing import NamedTuple

import dask.array as da
import numpy as np
import sparse
from hypothesis import strategies as st

import spores_dask as sd

from .helpers import FORMATS

SIZES = (5, 5, 7, 7, 7, 3, 1)
DTYPES = ("float64",) * 6 + ("float32", "int64", "int8", "bool")
UNARY = """-a; a**2; a*a*a; a*0.5; a/4; a+1; 2-a; abs(a); np.square(a); np.tanh(a); np.exp(np.tanh(a)); np.log1p(abs(a))
np.maximum(a,0.3); a>0.37; a<-0.21; np.where(a>0.37,a,0); np.clip(a,-1,2); a.astype('f8'); a.T; a.sum(); a.sum(0)
a.sum(-1); a.sum(-1,keepdims=True); a.mean(); a.mean(0); a-a.mean(0); a[None]; a[...,None]; a.squeeze()
np.trace(a); np.diag(a); np.linalg.norm(a)**2; a+np.eye(len(a)); a*np.ones(a.shape); a+np.zeros(a.shape)
a-np.full(a.shape,1.5); np.broadcast_to(a,(3,*a.shape)); a@a.T; a.T@a; (a**2).sum(); a[1:]; a.var(0); rechunk(a)
np.round(a*0.37,1); np.atleast_2d(a); np.swapaxes(a,0,-1)"""
BINARY = """a+b; a-b; a*b; a*b; a/(abs(b)+1); a@b; a@b; a@b.T; a.T@b; np.dot(a,b); np.outer(a,b); np.maximum(a,b)
np.where(a>0.37,b,0); np.where(a>0.37,a,b); np.tensordot(a,b,1); np.tensordot(a,b,2); (a*b).sum(); ((a-b)**2).sum()
a*np.log(abs(b)+1); np.einsum('ij,ij->i',a,b); np.einsum('ij,kj->ki',a,b); np.einsum('ijk,jl->ikl',a,b); a-b@b.T
np.einsum('ij,ik,il->kl',a,b,b); a*b[:,None]; (a-b).T@(a-b); np.einsum('ijk,ik->j',a,b); a*(b@b.T)
a/np.outer(abs(b).sum(1)+1,abs(b).sum(0)+1)"""
OPERATIONS = [text.strip() for group in (UNARY, BINARY, BINARY) for text in group.replace("\n", ";").split(";")]


class Pair(NamedTuple):
    array: da.Array
    value: np.ndarray
    text: str
    noise: float  # how far rounding may have moved it


def leaf(random, name):
    shape = tuple(random.choice(SIZES) for _ in range(random.choice((2, 2, 2, 2, 2, 1, 3))))
    rng, dtype = np.random.default_rng(random.randint(0, 99)), random.choice(DTYPES)
    kind = random.choice(("coo", "coo", "numpy", "numpy", "numpy", *FORMATS))
    kind = "coo" if kind.startswith("cs") and len(shape) != 2 else kind
    density = 1 if kind == "numpy" else random.choice((0.15, 0.15, 0.4, 0))
    value = (rng.integers(-4, 9, shape) / 2 * (rng.random(shape) < density)).astype(dtype)
    chunks = tuple(tuple(np.diff(np.unique([0, n, *rng.integers(0, n, 2)])).tolist()) for n in shape)
    array = da.from_array(FORMATS[kind](value), chunks=chunks, asarray=False, name=False)
    array = sd.asarray(array) if kind.startswith("cs") else array  # SciPy's types fail to build in Dask
    array = array.persist() if random.random() < 0.7 else array
    return Pair(array, value, f"{name} = {kind} {dtype} {chunks} {density}", 1e-16)


@st.composite
def expressions(draw):
    """A list of pairs: leaves, then operations on what came before."""
    random = draw(st.randoms(use_true_random=True))  # drawn one by one, most operations would not fit their operands
    pairs = [leaf(random, f"x{n}") for n in range(random.randint(2, 4))]
    steps, first = random.randint(1, 7), len(pairs)
    for _ in range(8 * steps):
        operation = random.choice(OPERATIONS)
        at = [random.randrange(len(pairs)) for _ in "ab"]
        at[random.randrange(2)] = len(pairs) - 1 if random.random() < 0.7 else at[0]
        if (pair := _apply(operation, *(pairs[n] for n in at))) is not None:
            pairs.append(pair._replace(text=f"x{len(pairs)} = {operation} on x{at[0]}, x{at[1]}"))
        if len(pairs) == first + steps:
            break
    return pairs[:first], pairs[first:]


def _apply(operation, a, b):
    square = a.value.shape[1:] in ((), a.value.shape[:1])
    if (
        ("diag" in operation or "trace" in operation)
        and not square
        and np.lib.NumpyVersion(sparse.__version__) < "0.19.3"
    ):
        return None  # that step stays Dask's, and such a sparse raises in it
    try:
        with np.errstate(all="ignore"):
            value = np.asarray(eval(operation, {"np": np, "a": a.value, "b": b.value, "rechunk": lambda x: x}))
        array = eval(operation, {"np": da, "a": a.array, "b": b.array, "rechunk": lambda x: x.rechunk(2)})
    except Exception:
        return None
    contracts = any(word in operation for word in ("@", "dot", "einsum", "trace"))
    if contracts and (b.value if "b@b.T" in operation else value).dtype.name in ("bool", "int8"):
        return None  # stock Dask's own answer depends on the chunks
    if (
        (array.shape, array.dtype) != (value.shape, value.dtype)
        or not 0 < value.size < 3000
        or value.dtype == "float16"
    ):
        return None
    size = max(1.0, *(float(np.abs(x.astype(float)).max()) for x in (a.value, b.value, value)))
    if "np.log" in operation and b.value.dtype.itemsize == 1:
        return None  # NumPy takes it in float16
    epsilon = 1e-7 if "float32" in (a.value.dtype, b.value.dtype, value.dtype) else 1e-16
    noise = 20 * size * max(a.noise, b.noise, epsilon)
    return Pair(array, value, "", noise) if noise < 1e-3 * size or noise < 1e-2 else None
