"""Slices, gathers, joins, assignments and masks are planned with the algebra around them."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg

import spores_dask as sd

from .helpers import Ran, as_if_large, assert_optimized, dense, random_sparse, to_dask

M, N = 330, 240
_rng = np.random.default_rng(0)
VALUES = {
    "X": random_sparse((M, N), 0.02),
    "A": random_sparse((N, N), 0.02, seed=1),
    "U": _rng.random((M, 2)),
    "V": _rng.random((N, 2)),
    "w": _rng.random(N),
    "y": _rng.random(M),
    "z": _rng.integers(-M, M, 40),
    "labels": _rng.integers(0, 2, M),
    "groups": _rng.integers(0, 30, N),
}
ROWS, COLUMNS = _rng.integers(0, M, 50), _rng.integers(0, N, 50)


@pytest.fixture(autouse=True)
def planned():
    with as_if_large(dense="always", expand_gain=1):
        yield


def assigned(a, index, value):
    a = a.copy()
    a[index] = value
    return a


def points(a, *index):
    return a.vindex[index] if isinstance(a, da.Array) else a[index]


def written(text, module, values):
    names = {"np": module, "assigned": assigned, "points": points, "s": np.s_, "rows": ROWS, "columns": COLUMNS}
    E = values["X"] - values["U"] @ values["V"].T
    return eval(text, {**names, **values, "some": VALUES["y"] < 0.1, "E": E, "P": values["U"] @ values["V"].T})


def arrays(kind="coo"):
    made = {name: to_dask(value, 100, kind if name in "XA" else "numpy") for name, value in VALUES.items()}
    return {name: sd.asarray(array) if name in "XA" else array for name, array in made.items()}


def check(text, kind="coo"):
    """The result is right, and nothing of the size of X is made dense, by us or by Dask."""
    array = written(text, da, arrays(kind))
    plan, (result,), expected = sd.explain(array), sd.compute(array), written(text, np, VALUES)
    assert (result.shape, result.dtype) == (np.shape(expected), expected.dtype)
    np.testing.assert_allclose(dense(result), expected, rtol=1e-9, atol=1e-11)
    (planned,) = sd.optimize(array)
    assert not any(name.startswith(("matmul", "sub-")) for name in planned.dask.layers), plan.left_to_dask
    assert max(np.prod(stage.shape) * stage.density for stage in plan.stages) < M * N / 4, plan
    return plan


SELECTIONS = """E[5]; E[-1]; E[:,7]; E[5,7]; E[10:50]; E[300:20:-9]; E[::7,5:200:3]; E[rows]; E[:,columns]; E[[3]]
E[list(rows)][:,columns]; E[rows][5:20][::-1]; np.take(E,rows,axis=0); E[some]
points(E,rows,columns); points(P,rows,columns); points(E,rows,rows*0+3); E[None,5:9,None]; E.T[4]; (E**2)[1:].sum()
((P[1:]-P[:-1])**2).sum(); (E.T@E)[5:50:2,3:9]; np.exp(P)[rows]@V; (X@X.T)[rows]; (X-X.mean(0))[rows]@V; P[z]
P[z].sum(0); (A+np.eye(240))[3:30]; (A+np.eye(240))[5]; points(A+np.eye(240),columns,columns); (X>2)[rows].sum(0)
(X+1)[7]; (X!=0)[rows].sum(1); E.max(1)[rows]; P.argmax(1)[:9]; ((X-V.T[labels])**2).sum(); points(X@V,rows,rows%2)
P[y.argmax()]; (X*np.arange(240))[rows,3:70:2]; (E@V)[::-1]; (X@V)[z]; np.where(X>0,-np.inf,P)[42].argmax()"""


def listed(text):
    return [part.strip() for part in text.replace("\n", ";").split(";")]


@pytest.mark.parametrize("text", listed(SELECTIONS))
def test_only_what_is_selected_is_computed(text):
    check(text)


@pytest.mark.parametrize("kind", ["gcxs", "csr_array", "csc_array"])
def test_every_type_of_chunk_can_be_selected_from(kind):
    check("(E[rows][:,columns]**2).sum(0)+points(E,rows,columns)+E[7,:50]", kind)


JOINS = """np.concatenate([E,U],1)@np.concatenate([w,w[:2]]); np.concatenate([E,A])@w; (np.concatenate([E,A])**2).sum()
np.hstack([np.ones((330,1)),E]).T@y; np.block([[E,U],[A,V]]).sum(0); np.stack([E,E*2]).sum((1,2))
np.vstack([E,A])[325:335]; np.vstack([E,P])[rows+300]@V; np.stack([E,X],2).sum(1); np.concatenate([X*2,A]).max(0)
assigned(E,s[:,0],2)@w; assigned(E,s[5:90:3],0).sum(0); assigned(E,s[rows[:9],3:9],-1.5)@V; assigned(E,s[4],w).sum(1)
assigned(E,s[[7,300,7]],A[:3].sum(0)*U[:3,:1]).sum(0); assigned(X,s[:,5],0); assigned(X,s[9:2:-2,:],w).sum(0)
assigned(X,y>0.5,0).sum(0); assigned(E,s[:,0],np.inf)[:,1:].sum(); assigned(E,s[3,4],7)[2:5]
assigned(U,s[:240],E.T@U); assigned(X,E.sum(1)>-100,0); assigned(X,s[2],E[9]).sum(0)"""


@pytest.mark.parametrize("text", listed(JOINS))
def test_joins_and_assignments_are_summed_part_by_part(text):
    check(text)


MASKS = """(E[X>0]**2).mean(); E[X>0].sum(); abs(X[X!=0]-P[X!=0]).mean(); E[X>0].max(); E[X>0].std(); E[X>0]; X[X>2]
E[y>0.5].sum(0); E[y>0.5].mean(0); (E[y>0.5]**2).sum(); E[:,w>0.5].sum(1); E[y>0.5][:,w>0.5].mean(1).sum()
E[y>0.5]@V; E[y>0.5].T@U[y>0.5]; ((X[y>0.5]-U[y>0.5]@V.T)**2).sum(); (X[y>0.5]-X[y>0.5].mean(0)).var(0)
X[labels==1].max(0); np.stack([X[labels==c].mean(0) for c in range(2)]); (X[y>0.5]>0).sum(0); E[X.sum(1)>14][:,5]
E.ravel()@E.ravel(); (E.ravel()**2).sum(); (X.ravel()-P.ravel()).mean(); np.linalg.norm(E.reshape(-1)); E[y>2].sum(0)
(X[y>0.5]>9).any(0); np.nanmean(E[X>3]); (E[X>0]>0).all(); assigned(P,X>0,-np.inf)[3]; assigned(E,X==0,0).sum(1)
np.log(X[X>0]).sum(); (1/X[X>0]).mean(); E[(X>0)&(P>0.5)].sum(); (X[X>0]//2).sum(); E[X>0].min(); (X*2)[y>0.9]"""


@pytest.mark.parametrize("text", listed(MASKS))
def test_lazy_masks_are_planned_without_their_sizes(text):
    check(text)


def test_a_wide_result_of_a_lazy_filter_is_made_from_the_rows_that_it_keeps():
    array = written("E[y>0.9]", da, arrays())
    with Ran() as ran:
        np.testing.assert_allclose(dense(sd.compute(array)[0]), written("E[y>0.9]", np, VALUES))
    assert not any(name.startswith(("matmul", "sub-")) for name in ran.names)


STRUCTURES = """np.triu(A,1)@V; (np.tril(A)@np.tril(A)*A).sum(); np.tril(X,-3).sum(0)
E.reshape(330,12,20).mean(2).sum(0); ((labels[:,None]==labels)*(U@U.T)).sum()
(np.stack([E,2*E],1).reshape(660,240)@V); (groups[:,None]==groups)@V
((A-np.outer(w,w))*(groups[:,None]==groups)).sum()
(groups[:,None]==groups).sum(1); (groups!=groups[:,None])@w; (A*(groups[None].T==groups[None])).sum(0)
(np.floor(y*50)[:,None]==groups)@V; (np.where(w<0.1,np.nan,w)[:,None]==np.where(w<0.1,np.nan,w))@w"""


@pytest.mark.parametrize("text", listed(STRUCTURES))
def test_triangles_reshapes_and_equal_labels_stay_sparse_or_of_low_rank(text):
    check(text)


@pytest.mark.parametrize(
    "text", listed("(E.reshape(33,10,240)**2).sum((1,2)); E.reshape(3,110,12,20).sum(1); E.reshape(110,3,240).max(1)@w")
)
def test_a_reshape_is_pushed_down_to_the_leaves(text):
    array = written(text, da, arrays())
    assert not sd.explain(array).left_to_dask
    assert_optimized(array, written(text, np, VALUES))


SOLVES = """np.linalg.solve(G,(E@V).T).T; E@V@np.linalg.inv(G); np.linalg.solve(G,V.T@w); np.linalg.solve(G,V.T)@E.T
np.linalg.solve(S,(X@V)[...,None])[...,0]; np.linalg.inv(S).sum(0); np.linalg.solve(S,w[:2])[5:9]; np.linalg.inv(S)[:,0]
np.linalg.solve(S,G); np.linalg.solve(G[None],U[...,None]); np.linalg.solve(V[:2],U[:2].T)"""


@pytest.mark.parametrize("text", listed(SOLVES))
def test_small_solves_are_stages_of_the_plan(text):
    text = text.replace("G", "(V.T@V)").replace("S", "(np.einsum('ij,jk,jl->ikl',X,V,V)+np.eye(2))")
    plan = check(text)
    assert "LAPACK" in [stage.method for stage in plan.stages] and not plan.left_to_dask


@pytest.mark.parametrize("chunks", [6, 2])
def test_factorizations_agree_with_scipy(chunks):
    a, b = _rng.random((6, 6)), _rng.random((6, 4))
    a[:2, :2], positive = 0, a @ a.T + np.eye(6)  # Dask's own lu does not pivot across blocks, and fails here
    A, B, P = (da.from_array(matrix, chunks) for matrix in (a, b, positive))
    assert_optimized(da.linalg.solve(A, B), np.linalg.solve(a, b))
    assert_optimized(da.linalg.solve(P, B[:, 0], assume_a="pos"), np.linalg.solve(positive, b[:, 0]))
    for lower in (True, False):
        assert_optimized(da.linalg.cholesky(P, lower), scipy.linalg.cholesky(positive, lower))
        assert_optimized(
            da.linalg.solve_triangular(P, B, lower), scipy.linalg.solve_triangular(positive, b, lower=lower)
        )
        stack = da.linalg.cholesky(da.stack([P, 4 * P]), lower=lower)
        assert_optimized(stack, np.multiply.outer([1, 2], scipy.linalg.cholesky(positive, lower)))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        sd.compute(da.linalg.inv(0 * A))


@pytest.mark.parametrize("index", [M, -M - 1])
def test_a_lazy_index_out_of_range_raises(index):
    given = arrays()
    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        sd.compute((given["U"] @ given["V"].T)[da.from_array(np.array([0, index]))])


def test_each_minibatch_reuses_the_plan():
    from spores_dask.execute.rewriting import solve

    step = sd.function(lambda X, U, V, batch: ((X != 0) * (U @ V.T - X))[batch] @ V)
    given, (x, u, v) = arrays(), map(VALUES.get, "XUV")
    for n, batch in enumerate(_rng.integers(0, M, (3, 20))):
        planned = solve.cache_info().misses
        (result,) = sd.compute(step(*map(given.get, "XUV"), batch))
        np.testing.assert_allclose(result, ((x != 0) * (u @ v.T - x))[batch] @ v)
        assert solve.cache_info().misses == planned + (n == 0)


def test_a_lazy_index_out_of_range_raises_also_where_the_work_is_small_and_dense():
    table = da.from_array(np.arange(24.0).reshape(6, 4), (3, 4))
    with dask.config.set({"spores.dense": "auto"}), pytest.raises(IndexError, match="index 6"):
        sd.compute(table[da.from_array(np.array([0, 6, 1]), 2)])


def test_a_mask_as_an_argument_of_a_traced_function():
    x, step = random_sparse((6, 4), 0.5), sd.function(lambda X, keep: X[keep].sum(axis=1))
    for keep in (np.arange(6) % 2 == 0, np.arange(6) > 1):
        np.testing.assert_allclose(dense(step(to_dask(x, 3), keep).compute()), x[keep].sum(axis=1))


@pytest.mark.parametrize(
    "text",
    [
        "(X * D).ravel()[1:].sum()",
        "xp.stack([D, X]).sum(axis=0)",
        "xp.linalg.solve(X.T @ X + xp.eye(4), X.T @ D[:, 0])",
        "xp.linalg.inv(X.T @ X + xp.eye(4))",
        "(D.__setitem__(slice(2), X[:2]), D)[1]",
    ],
)
def test_sparse_and_dense_arrays_together_where_dask_raises(text):
    x, d = random_sparse((6, 4), 0.5), np.arange(24.0).reshape(6, 4)
    (value,) = sd.compute(eval(text, {"xp": da, "X": to_dask(x, (3, 4)), "D": da.from_array(d, (3, 4))}))
    np.testing.assert_allclose(dense(value), eval(text, {"xp": np, "X": x, "D": d.copy()}))


@pytest.mark.parametrize("chunks", [(350, 200), (500, 90)])
def test_long_rows_in_any_order(chunks):
    x, rows = random_sparse((700, 200), 0.7) * (np.arange(700) != 3)[:, None], np.tile([49, 3, 0, 7, 7, -1, 6, 3], 40)
    X = to_dask(x, chunks)
    assert_optimized(X[rows] @ np.arange(200.0), x[rows] @ np.arange(200.0))
    assert_optimized(X[da.from_array(rows, 300)] @ np.arange(200.0), x[rows] @ np.arange(200.0))


def test_chunks_with_different_fill_values_can_be_joined():
    values = random_sparse((6, 4))
    X = to_dask(values, 3)
    (found,) = sd.compute(da.concatenate([da.exp(X), X]))
    np.testing.assert_allclose(dense(found), np.concatenate([np.exp(values), values]))
