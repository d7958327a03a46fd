"""Random programs over every lifted operation, each run on Dask arrays and on NumPy's.

A result has to be as accurate as NumPy's. To learn how accurate that is, NumPy also runs each program a few
times with every rounding disturbed. `scripts/fuzz` runs many programs, and names the seeds of those that fail.
"""

import copy
import random
import re
import warnings
from typing import NamedTuple
from unittest import mock

import dask.array as da
import numpy as np
import sparse

import spores_dask as sd
from spores_dask.execute.executable import Executable

from .helpers import FORMATS, as_if_large, dense, optimized


def listed(*groups):
    return [text.strip() for group in groups for text in group.replace("\n", ";").split(";")]


SIZES = (5, 5, 7, 7, 7, 3, 1)
DTYPES = ("float64",) * 8 + ("float32", "int64", "int8", "bool")
SINGLE_DTYPES = ("float32",) * 20 + ("float64", "int8", "bool")
VALUES = ("plain", "plain", "plain", "offset", "full column", "full column", "empty rows", "wide")
UNARY = """-a; a**2; a*a*a; a*0.5; a/4; a+1; 2-a; abs(a); np.square(a); np.tanh(a); np.exp(np.tanh(a)); np.log1p(abs(a))
np.maximum(a,0.3); a>0.37; a<-0.21; np.where(a>0.37,a,0); np.clip(a,-1,2); a.astype('f8'); a.T; a.sum(); a.sum(0)
a.sum(-1); a.sum(-1,keepdims=True); a.mean(); a.mean(0); a-a.mean(0); a[None]; a[...,None]; a.squeeze()
np.trace(a); np.diag(a); np.linalg.norm(a)**2; a+np.eye(len(a)); a*np.ones(a.shape); a+np.zeros(a.shape)
a-np.full(a.shape,1.5); np.broadcast_to(a,(3,*a.shape)); a@a.T; a.T@a; (a**2).sum(); a.var(0); rechunk(a)
np.round(a*0.37,1); np.atleast_2d(a); np.swapaxes(a,0,-1); a-a.mean(0); (a**2).sum(0); (a**2).sum(-1); a==0
np.exp(a-a.max(0)); np.where(a!=0,a,1/(len(a)-(a!=0).sum(0))); np.floor(a); a*0.1; a/3; a>=1; assigned(a)"""
REDUCTIONS = """a.max(-1); a.min(); a.min(0); a.argmax(0); a.argmin(-1); a.argmax(); a.std(-1); np.nanvar(a,0); a.var()
np.nanmax(a,-1); np.nanmean(a,0); a.any(0); a.all(-1); np.count_nonzero(a,0); (1+np.tanh(a)/2).prod(0); topk(a,2)
topk(a,-3); np.linalg.norm(a,1,0); np.linalg.norm(a,np.inf,-1); np.nansum(np.where(a>0.37,np.nan,a),0)
np.exp(np.where(a!=0,np.tanh(a),-np.inf)).sum(-1); np.nanargmin(np.where(a>3.1,np.nan,a),-1); argtopk(a,-2)"""
BINARY = """a+b; a-b; a*b; a*b; a/(abs(b)+1); a@b; a@b; a@b.T; a.T@b; np.dot(a,b); np.outer(a,b); np.maximum(a,b)
np.where(a>0.37,b,0); np.where(a>0.37,a,b); np.tensordot(a,b,1); np.tensordot(a,b,2); (a*b).sum(); ((a-b)**2).sum()
a*np.log(abs(b)+1); np.einsum('ij,ij->i',a,b); np.einsum('ij,kj->ki',a,b); np.einsum('ijk,jl->ikl',a,b); a-b@b.T
np.einsum('ij,ik,il->kl',a,b,b); a*b[:,None]; (a-b).T@(a-b); np.einsum('ijk,ik->j',a,b); a*(b@b.T); a-b; a[:,None]-b
a/np.outer(abs(b).sum(1)+1,abs(b).sum(0)+1); np.floor(10*a/(abs(b)+1)); a/(abs(b)+1)*(abs(b)+1)==a"""
# `m(a)` is a NumPy mask of a's rows, and `p(a, n)` is n of its positions. Other masks are lazy.
SELECTIONS = """a[1:]; a[0]; a[-1,...]; a[::-2]; a[...,1]; a[...,1::2]; a[1:-1,::-1]; a[2,1]; a[p(a,4)]; a[p(a,60)]
a[m(a)]; a[:,p(a.T,3)]; np.take(a,p(a,2),0); points(a,p(a,5),p(a.T,5)); a[lazy(p(a,6),a)]; a[:,lazy(p(a.T,50),a)]
np.concatenate([a,b]); np.concatenate([a,b],-1); np.stack([a,b],1); np.block([[a,b],[b,a]]); np.hstack([a,a[:,:1]*0+1])
put(a,s[0],2); put(a,s[...,1::2],0); put(a,s[p(a,3)],-1.5); put(a,a>0.37,0); put(a,a==0,1); put(a,s[1],b); put(a,m(a),3)
put(a,s[:2],b[:2]); np.triu(a); np.tril(a,-1); a.ravel(); a.reshape(-1,2,*a.shape[1:]); a.reshape(-1,a.shape[-1])
a.reshape(*a.shape[:-1],3,-1); a.ravel()@b.ravel(); a[None,1:3]; (np.floor(a[:,:1])==np.floor(a[:,0]))@b"""
MASKS = """a[b>0.37].sum(); a[b!=0].mean(); a[a>0.37].max(); (a[b!=0]**2).sum(); a[b>0.37].var(); a[b[:,0]>0.37].sum(0)
a[b[:,0]<2.1].mean(0); a[:,b[0]<2.1].sum(1); a[b[:,0]<2.1].T@b[b[:,0]<2.1]; a[b[:,0]<2.1].min(0); a[b[:,0]<2.1].std()
a[b[:,0]<2.1][:,b[0]<2.1].sum(); (a[b!=0]-b[b!=0]).sum(); (a[b[:,0]<2.1]>0.37).any(0); a[b>0.37]; a[b[:,0]<2.1]
a[b[:,0]<2.1].sum(1); (a[b[:,0]<2.1]-a[b[:,0]<2.1].mean(0))[:,0]; a[:,b[0]<2.1]*2"""
MOVES = (*listed(SELECTIONS), *listed(MASKS), "assigned(a)")  # which stay Dask's where that gains nothing
CONTRACTIONS = ("@", "dot", "einsum", "trace")
SUMS = (*CONTRACTIONS, "sum", "mean", "norm", "var", "std", "prod")
JUMPS = ("floor", "round", "a>=", "a==", "==a", "arg", "any", "all", "nonzero")
REPLICAS = 3
# Half of the programs are like models: they make a sparse matrix dense, work on it, and sum it again.
MODEL = ((48, 36), (48, 36), (48, 2), (36, 2), (36,), (48, 1))
WIDEN = """x0-x0.mean(0); x0-x0.mean(1,keepdims=True); x0-x2@x3.T; x0-x4; x0+x5; x0+1; np.exp(np.tanh(x0)-np.tanh(x4))
np.exp(x0-x0.max(0)); np.where(x0!=0,x0,x2@x3.T); np.where(x0!=0,x0,1/(48-(x0!=0).sum(0))); x0[:,None]-x3.T; x0==0
x0-x1-x5*x4; (1+x0*x0)*((x0>0.37)-x2@x3.T); x2[:,None]-x3; np.maximum(x0,x4); 1/(1+abs(x0)); x0.T@x1+np.eye(36)"""
WORK = "a**2; a**2; a*a*a; a*b; a*b; a-b; a+b; -a; a/4; a/(abs(b)+1); a.T; abs(a); np.tanh(a)"
NARROW = "a.sum(); a.sum(0); a.sum(-1); a.mean(0); a@b; a@b; a.T@b; b.T@a; a.T@a; a@a.T; (a**2).sum(0); (a**2).sum(-1)"
# From JOINS on, a program joins the facts x0 to the tables x1, x2 and x3, by the keys x4, x5 and x6. The last row of a
# table may hold anything, and no key names it. `k(a)` is a NumPy key. `w(a)` and `c(a)` fit a's rows and its columns.
JOINS, FACTS, TABLES = 1_000_000, 40, (6, 9, 4)
JOIN = """np.hstack([x0,x1[x4]]); np.hstack([x1[x4],x0,x2[x5]]); np.hstack([x0,np.hstack([x2,x3[x6]])[x5]]); x1[x4]
np.hstack([x0,x1[x4],x2[x5]]); np.hstack([x1[x4],x1[k(x1)]]); np.hstack([x0,(2*x1+1)[x4],abs(x2)[k(x2)]]); x3[x6][x5]
np.hstack([np.ones((40,1)),x0[:,:1],x2[x5]]); np.vstack([x0.T,x1.T[:,x4]]).T; x1[x4,:1]*x2[x5]; x1[x4]-x2[x5][:,:1]
np.stack([x1[x4,0],x0[:,0],x2[:,0][x5]],1); np.hstack([x0,(x1@c(x1))[x4]]); np.hstack([x2[x5],x0*x1[x4][:,:1]])"""
ON_JOIN = """a*w(a)[:,None]; a-a.mean(0); a**2; a*a*a; abs(a); np.tanh(a); a+1; a-c(a)[:,0]; a*c(a)[:,0]; a>0.37
a[::2]; a[p(a,60)]; a[:,p(a.T,3)]; np.where(a>0.37,a,0); a.astype('f8'); a[m(a)]; a/(abs(a).sum(1,keepdims=True)+1)
np.hstack([a,a**2]); np.maximum(a,c(a)[:,0]); a+w(a)[:,None]; put(a,s[...,1::2],0); a*(w(a)>0)[:,None]; a[:,1:]"""
OF_JOIN = """a@c(a); a.T@w(a); a.T@(w(a)*(a@c(a)[:,0])); a.T@(w(a)[:,None]*a); a.T@(a@c(a)); (a*a).T@w(a); a.var(0); a*1
((a[:,None]-c(a).T)**2).sum(2); ((a@c(a))**2+a**2@c(a)**2).sum(1); a[w(a)>0].sum(0); a.max(0); a.min(1); a.T@a"""


class Value(NamedTuple):
    array: da.Array
    value: np.ndarray
    replicas: list  # the value with other rounding errors
    text: str
    summed: bool = False  # is there a sum under it, whose order is free?
    lifted: bool = True


def assigned(a):
    a = a.copy()
    a[0] = 2
    return a


def put(a, index, value):
    a = a.copy()
    a[index] = value
    return a


def points(a, *index):
    return a.vindex[index] if isinstance(a, da.Array) else a[index]


def _like(a, values):
    return da.from_array(values, 16) if isinstance(a, da.Array) else values


INDICES = {
    "put": put,
    "points": points,
    "s": np.s_,
    "m": lambda a: np.arange(len(a)) % 3 != 1,
    "p": lambda a, count: np.random.default_rng(count).integers(-len(a), len(a), count),
    "k": lambda a: np.random.default_rng(1).integers(-len(a), -1, FACTS),
    "w": lambda a: _like(a, np.random.default_rng(2).normal(size=len(a))),
    "c": lambda a: _like(a, np.random.default_rng(3).normal(size=(a.shape[-1], 2))),
    "lazy": lambda index, a: da.from_array(index, 4) if isinstance(a, da.Array) else index,
}


def topk(a, k):
    if a.shape[-1] < abs(k):
        raise ValueError("there are too few")
    return a.topk(k) if isinstance(a, da.Array) else np.sort(a)[..., :: -np.sign(k)][..., : abs(k)]


def argtopk(a, k):
    topk(a, k)
    return a.argtopk(k) if isinstance(a, da.Array) else np.argsort(a, stable=True)[..., : abs(k)]


def evaluate(operation, module, operands):
    rechunk = (lambda x: x.rechunk(2)) if module is da else (lambda x: x)
    with np.errstate(all="ignore"):
        steps = {"rechunk": rechunk, "assigned": assigned, "topk": topk, "argtopk": argtopk}
        return eval(operation, {"np": module, **steps, **INDICES, **operands})


def leaf(choose, rng, name, dtypes, shape=None, last_row=None):
    """With a shape of MODEL, it is a matrix that is all but empty, or a dense factor."""
    dtype, kind = choose(dtypes), choose(("coo", "coo", "coo", "numpy", "numpy", *FORMATS))
    densities = (0.15, 0.15, 0.4, 0)
    if shape is None:
        shape = tuple(choose(SIZES) for _ in range(choose((2, 2, 2, 2, 2, 1, 3))))
    elif shape in MODEL:
        kind, densities = "coo" if shape == MODEL[0] else "numpy", (0.01, 0.04)
    kind = "coo" if kind.startswith("cs") and len(shape) != 2 else kind
    density = 1 if kind == "numpy" else choose(densities)
    value, hard = rng.integers(-4, 9, shape) / 2, choose(VALUES) if dtype == "float64" else "plain"
    offset = choose((1e5, 1.7e9, -45.0))
    value = {"offset": value + offset + rng.random(shape), "wide": value * 10.0 ** rng.integers(-6, 7, shape)}.get(
        hard, value
    )
    if shape in MODEL[2:4]:  # or many cells of a product would be 0 only as NumPy happens to round
        value = value + rng.random(shape) / 4
    value = np.where(rng.random(shape) < density, value, 0)
    if hard == "full column":
        value[..., 0] = offset + rng.random(shape[:-1])
    if hard == "empty rows":
        value[::2] = 0
    if last_row is not None and "float" in dtype:
        value[-1] = last_row
    value = value.astype(dtype)
    chunks = tuple(tuple(np.diff(np.unique([0, n, *rng.integers(0, n, 2)])).tolist()) for n in shape)
    array = da.from_array(FORMATS[kind](value), chunks=chunks, asarray=False, name=False)
    array = sd.asarray(array) if kind.startswith("cs") else array  # SciPy's types fail to build in Dask
    array = array.persist() if rng.random() < 0.7 else array
    return Value(array, value, [value] * REPLICAS, f"{name} = {kind} {dtype} {chunks} {density} {hard}")


def key(choose, rng, name, length, rows):
    dtype = choose(("int64", "int64", "int32", "int8", "uint8"))
    value = rng.integers(0, choose((rows - 1, rows - 1, 2)), length)
    value = (value - rows * rng.integers(0, 1 + (dtype != "uint8"), length)).astype(dtype)
    array = da.from_array(value, choose((-1, 7, 16)), name=False)
    array = array.persist() if rng.random() < 0.7 else array
    return Value(array, value, [value] * REPLICAS, f"{name} = {dtype} {array.chunks} {value.tolist()}")


def join_leaves(choose, rng, dtypes):
    values = [leaf(choose, rng, "x0", dtypes, (FACTS, choose((1, 2, 3))))]
    for n, rows in enumerate(TABLES, 1):
        last_row = choose((None, None, np.nan, np.inf, -np.inf, 1e30))
        table = leaf(choose, rng, f"x{n}", dtypes, (rows, choose((1, 2, 5, 11))), last_row)
        if is_unseen := choose((False, True)):  # so that the planner does not know of the last row
            table = table._replace(array=table.array.map_blocks(copy.copy, meta=table.array._meta))
        values.append(table._replace(text=f"{table.text} {last_row} {is_unseen}"))
    lengths = zip((FACTS, FACTS, TABLES[1]), TABLES, strict=True)
    return values + [key(choose, rng, f"x{n}", *pair) for n, pair in enumerate(lengths, 4)]


def disturbed(value, rng):
    if value.dtype.kind != "f":
        return value
    return np.asarray(value * (1 + 2 * np.finfo(value.dtype).eps * rng.standard_normal(value.shape)), value.dtype)


def applied(operation, operands, rng):
    """None if the operation does not fit its operands, or has no one right answer on them."""
    used = list(operands.values())
    a, b = used[0], used[-1]
    try:
        value = np.asarray(evaluate(operation, np, {name: operand.value for name, operand in operands.items()}))
        if not 0 < value.size < 4000:
            return None
        array = evaluate(operation, da, {name: operand.array for name, operand in operands.items()})
    except Exception:
        return None
    shape = tuple(known if np.isnan(n) else n for n, known in zip(array.shape, value.shape, strict=False))
    if (shape, array.ndim, array.dtype) != (value.shape, value.ndim, value.dtype) or value.dtype == "float16":
        return None
    if not np.abs(value * 1.0).max() < (1e30 if value.dtype.itemsize < 8 else 1e100):
        return None
    contracts = any(word in operation for word in CONTRACTIONS)
    if contracts and sum(operand.value.dtype.itemsize == 1 for operand in used) >= min(
        2, len(used) - ("b@b.T" in operation)
    ):
        return None  # stock Dask's own answer depends on the chunks
    if re.search("log|tanh|exp", operation) and any(operand.value.dtype.itemsize == 1 for operand in used):
        return None  # NumPy takes it in float16
    if any(np.isnan(operand.array.size) for operand in used) and (
        len(used) > 1 or operation not in listed(WORK, NARROW)
    ):
        return None  # the chunks of two filtered arrays need not match
    sums = any(word in operation for word in SUMS)
    summed = sums or any(operand.summed for operand in used)
    jumps = any(word in operation for word in JUMPS)
    if jumps and summed:
        return None  # a tie may fall either way
    if operation in (*MOVES, *listed(ON_JOIN)) and any(
        re.search(rf"\b{n}(\[.{{1,3}}\])?[<>=!]", operation) and x.summed for n, x in operands.items()
    ):
        return None
    several = sums or sum(map(operation.count, "+-*/(")) > 1
    replicas, exact = [], operation
    for n in range(REPLICAS):
        inputs = {
            name: disturbed(operand.replicas[n], rng) if several else operand.replicas[n]
            for name, operand in operands.items()
        }
        if operation in listed(MASKS):  # the mask is that of the true values
            exact = re.sub(r"\b([ab])((\[.{1,3}\])?[<>!]=?\d[\d.]*\])", r"\1_\2", operation)
            inputs |= {f"{name}_": operand.value for name, operand in operands.items()}
        replicas.append(disturbed(np.asarray(evaluate(exact, np, inputs)), rng))
    left = operation in (*MOVES, *listed(JOIN))
    left |= "outer" in operation and (a.value.ndim != 1 or b.value.ndim != 1 or value.dtype.itemsize < 8)
    oblong = any(word in operation for word in ("diag", "trace")) and a.value.shape[1:] not in ((), a.value.shape[:1])
    if oblong and np.lib.NumpyVersion(sparse.__version__) < "0.19.3":
        return None  # that step stays Dask's, and such a sparse raises in it
    lifted = not (left or oblong) and all(operand.lifted for operand in used)
    return Value(array, value, [value] * REPLICAS if jumps else replicas, "", summed, lifted)


def program(seed, dtypes=DTYPES):
    """The leaves, the steps as an operation and two positions, and all the values."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    count, steps = chooser.randint(2, 7), []
    if seed >= JOINS:
        values = join_leaves(chooser.choice, rng, dtypes)
        menus = [listed(JOIN), *[listed(ON_JOIN)] * (count % 3), listed(OF_JOIN, OF_JOIN, NARROW, REDUCTIONS)]
    elif seed % 2:
        values = [leaf(chooser.choice, rng, f"x{n}", dtypes) for n in range(chooser.randint(2, 4))]
        menus = [listed(UNARY, REDUCTIONS, BINARY, BINARY)] * count
    else:
        values = [leaf(chooser.choice, rng, f"x{n}", dtypes, shape) for n, shape in enumerate(MODEL)]
        last = listed(NARROW if seed % 6 else REDUCTIONS)
        menus = [listed(WIDEN), *[listed(WORK)] * (count % 3), last, *[listed(UNARY, BINARY)] * (count % 2)]
    if seed % 5 < 3 and seed < JOINS:
        menus.insert(chooser.randint(1 - seed % 2, len(menus) - 1), listed(SELECTIONS, MASKS))
        menus.insert(chooser.randint(1, len(menus)), listed(SELECTIONS, MASKS, WORK))
    first = len(values)
    for _ in range(300):
        if len(steps) == len(menus):
            break
        operation, at = chooser.choice(menus[len(steps)]), [chooser.randrange(len(values)) for _ in "ab"]
        at[chooser.randrange(1 + seed % 2)] = len(values) - 1 if chooser.random() < 0.8 else at[0]
        if seed >= JOINS:
            at = [len(values) - 1] * 2
        names = {"a": at[0], "b": at[1]} | {f"x{n}": n for n in range(first)}
        names = {name: n for name, n in names.items() if re.search(rf"\b{name}\b", operation)}
        if (made := applied(operation, {name: values[n] for name, n in names.items()}, rng)) is not None:
            values.append(made._replace(text=f"x{len(values)} = {operation} with {names}"))
            steps.append((operation, names))
    return first, steps, values


def check(seed, kernels="never", precision="double"):
    """Raises if the program's last values are wrong. Returns how they were computed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", sd.CancellationWarning)
        first, steps, values = program(seed, DTYPES if precision == "double" else SINGLE_DTYPES)
        chooser = random.Random(-seed)
        wanted, way = (
            values[-min(len(steps), chooser.choice((1, 1, 2, 3))) :],
            chooser.choice(("compute",) * 3 + ("function",)),
        )
        layout = chooser.choice(("auto", "rows", "rows", "columns", "grid"))

        def run(*arrays):
            arrays = list(arrays)
            for operation, names in steps:
                arrays.append(evaluate(operation, da, {name: arrays[n] for name, n in names.items()}))
            return tuple(arrays[-len(wanted) :])

        try:
            options = {"layout": layout, "precision": precision, "expand_gain": 1, "node_limit": 400}
            with as_if_large(kernels, strict=True, dense="always", **options):
                if way == "function":
                    results = _traced(run, values[:first], wanted)
                else:
                    results, way = _computed(wanted)
            for term, result in zip(wanted, results, strict=True):
                _compare(term, dense(result))
        except Exception as error:
            error.add_note(f"seed {seed}, {way}, {layout}, kernels {kernels}\n" + "\n".join(v.text for v in values))
            raise
    return way


def _traced(run, leaves, wanted):
    with mock.patch.object(Executable, "__call__", autospec=True, side_effect=Executable.__call__) as called:
        results = sd.compute(*sd.function(run)(*(source.array for source in leaves)))
    if all(term.lifted for term in wanted):
        assert not {name for call in called.call_args_list for name in call.args[0].steps_left_to_dask}
    return results


def _computed(wanted):
    arrays = [term.array for term in wanted]
    plan = sd.explain(*arrays)
    if not all(term.lifted for term in wanted) or not all(array.dask.dependencies[array.name] for array in arrays):
        return sd.compute(*arrays), "partly by Dask" if plan.left_to_dask else "selected"
    # All that may stay Dask's is the making of the leaves.
    assert all(name.startswith(("array-", "to_coo-", "original-")) for name in plan.left_to_dask), plan.left_to_dask
    if any(array.name in plan.left_to_dask for array in arrays):
        return sd.compute(*arrays), "a leaf"
    return optimized(*arrays), "expanded" if plan.expanded else "planned"


def _compare(term, result):
    assert (result.shape, result.dtype) == (term.value.shape, term.value.dtype)
    expected = term.value * 1.0
    noise = np.max([np.abs(replica * 1.0 - expected) for replica in term.replicas], axis=0)
    if (wrong := ~(np.abs(result * 1.0 - expected) <= 1e-6 * np.abs(expected) + 300 * noise)).any():
        raise AssertionError(f"got {result[wrong][:4]} for {term.value[wrong][:4]} ± {noise[wrong][:4]} in {term.text}")
