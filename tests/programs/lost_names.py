"""Imports the package again and again, each time with other private names gone."""

import pkgutil
import sys
import warnings

import dask.array as da
import distributed
import numpy as np
import scipy.sparse

S = scipy.sparse.random_array((40, 30), density=0.2, rng=0)


def imported_without(*paths):
    for name in [name for name in sys.modules if name.startswith("spores_dask")]:
        del sys.modules[name]
    owners = [(pkgutil.resolve_name(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in paths]
    kept = [vars(owner)[name] for owner, name in owners]
    for owner, name in owners:
        delattr(owner, name)
    import spores_dask

    for (owner, name), value in zip(owners, kept, strict=True):  # since Dask itself still needs them
        setattr(owner, name, value)
    return spores_dask


def under_enabled(sd, array):
    with sd.enabled():
        return array.compute()


def check_stock_dask_runs(*paths):
    sd = imported_without(*paths)
    X, v = sd.asarray(S, (10, 30)), da.ones(30)

    def f(X, v):
        return X.T @ (X @ (2 * v)) / v.sum()

    for run in (
        lambda: sd.compute(f(X, v))[0],
        lambda: sd.persist(f(X, v))[0].compute(),
        lambda: under_enabled(sd, f(X, v)),
        lambda: sd.function(f)(X, v).compute(),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.testing.assert_allclose(run(), f(S, np.ones(30)))
        said = [str(warning.message) for warning in caught if warning.category is sd.OptimizerWarning]
        assert said and all(path in message for message in said for path in paths), said
    with warnings.catch_warnings(action="ignore"):
        assert sd.explain(f(X, v)).tasks == 0


warnings.filterwarnings("error", ".*spores_dask")
check_stock_dask_runs("dask.array.routines._matmul")
check_stock_dask_runs("dask._expr._ExprSequence", "dask._expr.HLGExpr", "dask.base.collections_to_expr")
check_stock_dask_runs(
    "dask._task_spec.convert_legacy_graph",
    "dask.blockwise._fuse_annotations",
    "dask.array.core._enforce_dtype",
    "dask.array.core._concatenate2",
    "dask.array.wrap._broadcast_trick_inner",
    "dask.array.reductions.mean_agg",
)

# A patch that cannot be made says what is lost, and the optimizer still runs.
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    sd = imported_without("distributed.Client._send_to_scheduler_safe", "dask.array.linalg.inv")
said = " ".join(str(warning.message) for warning in caught)
assert "fill values" in said and "cannot solve stacks" in said, said
X = sd.asarray(S)
assert sd.explain(X.sum()).tasks and np.isclose(sd.compute(X.sum())[0], S.sum())

# Without the patch of fill values, a cluster is refused.
with distributed.Client(
    n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
):
    np.testing.assert_raises_regex(RuntimeError, "lose the fill values", sd.compute, (X + 1).sum())
