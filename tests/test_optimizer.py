"""The optimizer from end to end: fused operators, plans, caches and limits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse

import spores_dask as sd
from spores_dask.execute import rewriting
from spores_dask.models.als import improve_rows

from .helpers import as_if_large, assert_optimized, dense, optimized, random_sparse, to_dask

# SystemML's fused operators, with M = U @ V.T.
FUSED = """(W*(X-M)**2).sum(); ((X-W*M)**2).sum(); ((X-M)**2).sum(); U.T@(W/(M+1e-8)); ((X!=0)*(M-X))@V; W*M
(X*np.log(M+1e-8)).sum(); W*np.log(1/(1+np.exp(-M))); W/np.sqrt(M); X.T@(w*(X@v)); X.T@(X@v-w); U*(1-U)
(U*U*U).sum(axis=0); (X*W*X).sum(); X+0.5*W; (X+W)@V"""


@pytest.fixture(scope="module")
def operands():
    rng = np.random.default_rng(0)
    values = {name: rng.random(shape) + 0.1 for name, shape in {"U": (60, 4), "V": (45, 4), "w": 60, "v": 45}.items()}
    arrays = {name: to_dask(value, 25, "numpy") for name, value in values.items()}
    for seed, name in enumerate("XW"):
        values[name] = random_sparse((60, 45), 0.015, seed)
        arrays[name] = to_dask(values[name], ((25, 5, 30), (20, 25)))
    for namespace in (values, arrays):
        namespace["M"] = namespace["U"] @ namespace["V"].T
    return values, arrays


def large(m=30_000, n=20_000, entries=200_000, chunks=(5000, 5000)):
    X = scipy.sparse.random_array((m, n), density=entries / m / n, rng=0).tocsr()
    U, V = (np.random.default_rng(size).random((size, 10)) for size in (m, n))
    return (X, U, V), (
        sd.asarray(X, chunks),
        to_dask(U, (chunks[0], -1), "numpy"),
        to_dask(V, (chunks[1], -1), "numpy"),
    )


@pytest.mark.parametrize("text", [text.strip() for text in FUSED.replace("\n", ";").split(";")])
def test_fused_operator_runs_in_kernels(text, operands):
    values, arrays = operands
    array = eval(text, {"np": da, **arrays})
    with as_if_large("always"):
        stages = sd.explain(array).stages
        assert any(stage.method.startswith("kernel") for stage in stages)
        assert not any(sorted(stage.shape) == [45, 60] and stage.density == 1 for stage in stages)
        assert_optimized(array, eval(text, {"np": np, **values}))


def test_sparse_results_stay_sparse(operands):
    values, arrays = operands
    for text in ("X.T@X", "X@W.T", "X*W", "X-W", "X*M", "np.log1p(X)", "np.log(1+X)"):
        with as_if_large():
            (result,) = sd.compute(eval(text, {"np": da, **arrays}))
        assert isinstance(result, sparse.COO)
        np.testing.assert_allclose(dense(result), eval(text, {"np": np, **values}), atol=1e-12)


@pytest.mark.parametrize("rank", [1, 7, 64, 200])
def test_kernels_at_any_rank(rank):
    x, (u, v) = (
        random_sparse((300, 280), 0.02),
        (np.random.default_rng(n).random((n, rank)) for n in (300, 280)),
    )
    X, U, V = to_dask(x, 150), to_dask(u, (150, -1), "numpy"), to_dask(v, (150, -1), "numpy")
    with as_if_large("always"):
        assert_optimized(X.T @ (((X != 0) * (U @ V.T - X)) @ V), x.T @ (((x != 0) * (u @ v.T - x)) @ v))


@pytest.fixture
def without_seeds():
    with dask.config.set({"spores.seeds": False}):
        yield


def test_the_rules_alone_find_the_three_term_loss(without_seeds):
    (x, u, v), (X, U, V) = large(entries=2_000_000)
    loss = ((X - U @ V.T) ** 2).sum()
    plan = sd.explain(loss)
    assert plan.before == "loss = sum((X - U @ V')^2)"
    assert plan.after.count("sum(") == 3 and "sum(X^2)" in plan.after and "U' @ U" in plan.after
    assert plan.expanded and plan.cost_after < plan.cost_before / 100
    assert_optimized(loss, (x * x).sum() - 2 * (u * (x @ v)).sum() + ((u.T @ u) * (v.T @ v)).sum())


@pytest.mark.parametrize("matching", ["all", "sample"])
@pytest.mark.parametrize("extraction", ["greedy", "ilp"])
def test_every_search_option_avoids_the_product(matching, extraction):
    (x, u, v), (X, U, V) = large()
    with dask.config.set({"spores.matching": matching, "spores.extraction": extraction}):
        assert sd.explain((U @ V.T - X) @ V).expanded
        assert_optimized((U @ V.T - X) @ V, u @ (v.T @ v) - x @ v)


def test_the_papers_cost_counts_stored_values_and_ours_the_arithmetic():
    x, (a, b) = random_sparse((90, 60), 0.1), (np.random.default_rng(0).random(n) for n in ((20, 90), (60, 15)))
    product = da.from_array(a) @ to_dask(x, 45) @ da.from_array(b)
    with as_if_large(cost="nonzeros"):
        assert_optimized(product, a @ x @ b)
    wide = da.random.random((200, 30_000)) @ large()[1][0] @ da.random.random((20_000, 150))
    with dask.config.set({"spores.cost": "nonzeros"}):
        counted = sd.explain(wide)
    timed = sd.explain(wide)
    assert len(counted.stages) == 1 < len(timed.stages) and counted.cost_after > 3 * timed.cost_after


def test_outputs_share_work():
    (x, u, v), (X, U, V) = large()
    outputs = X @ V, ((X @ V) * U).sum(), (V.T @ X.T).sum(axis=1)
    assert sum("entries" in stage.method for stage in sd.explain(*outputs).stages) == 1
    for value, expected in zip(optimized(*outputs), (x @ v, (x @ v * u).sum(), (x @ v).sum(0)), strict=True):
        np.testing.assert_allclose(value, expected)


def test_a_long_program_is_planned_in_regions_and_within_a_budget():
    (x, u, v), (X, U, V) = large(900, 700, 4000, (400, 400))

    def sweep(X, U, V):
        U = improve_rows(X, U, V, 0.1, True, 2.0)
        return improve_rows(X.T, V, U, 0.1, True, 2.0)

    with dask.config.set(scheduler="sync"):
        expected = np.asarray(sweep(x.toarray(), u, v))
    program = sweep(X, U, V)
    assert len(program.dask.layers) > 100
    with as_if_large(time_budget=60):
        assert max(np.prod(stage.shape) * stage.density for stage in sd.explain(program).stages) < 900 * 700 / 10
        assert_optimized(program, expected, rtol=1e-6)
    with dask.config.set({"spores.kernels": "never", "spores.time-budget": 0}):
        assert "best plan so far" in str(sd.explain(program))
        assert_optimized(program, expected, rtol=1e-6)


def test_a_plan_serves_new_values_but_no_other_expression(operands):
    values, arrays = operands
    x, X = values["X"], arrays["X"]
    rewriting.solve.cache_clear()
    for factor in (2.0, 3.0):
        assert_optimized((X * factor) @ (arrays["V"] + factor).persist(), (x * factor) @ (values["V"] + factor))
    assert rewriting.solve.cache_info().currsize == 1
    for threshold in (0.0, -1.0, 2.0):
        assert_optimized(((threshold < X) * arrays["M"]).sum(), ((x > threshold) * values["M"]).sum())
    square = X[:45].persist()
    for text in ("S@S", "S@S.T", "S.T@S", "S*S.T", "S.sum(0)", "S.sum(1)", "S-S.T", "S.T-S"):
        assert_optimized(eval(text, {"S": square}), eval(text, {"S": x[:45]}))


def test_look_alike_layers_stay_opaque(operands):
    values, arrays = operands
    U = arrays["U"]
    for fake in (
        U.map_blocks(lambda block: block + 1, name="mul-0"),
        U.map_blocks(lambda block: block + 1, token="sum"),
    ):
        assert fake.name in sd.explain(fake.sum()).left_to_dask
        np.testing.assert_allclose(sd.compute(fake.sum())[0], (values["U"] + 1).sum())
    square = to_dask(values["M"][:40, :40], 20, "numpy")
    turned = square.map_blocks(np.transpose, axes=(1, 0))
    np.testing.assert_allclose(sd.compute(turned * 2)[0], turned.compute() * 2)


def test_the_algebra_on_both_sides_of_opaque_steps_is_optimized():
    (x, u, v), (X, U, V) = large()
    with_intercept = da.concatenate([X, da.ones((X.shape[0], 1), chunks=(5000, 1))], axis=1)
    inner = ((U @ V.T - X) @ V).map_blocks(np.cbrt)[:, :3]
    result = with_intercept.T @ inner
    assert sd.explain(result).expanded
    expected = scipy.sparse.hstack([x, np.ones((x.shape[0], 1))]).T @ np.cbrt(u @ (v.T @ v) - x @ v)[:, :3]
    np.testing.assert_allclose(sd.compute(result)[0], expected)


def test_arguments_pass_through_in_order(operands):
    values, arrays = operands
    X = arrays["X"]
    first, text, nested, number, last = sd.compute(X.sum(), dask.delayed(str)("d"), {"k": [X.mean()]}, 7, X.sum() * 2)
    assert (first, text, nested, number, last) == (
        values["X"].sum(),
        "d",
        {"k": [values["X"].mean()]},
        7,
        2 * first,
    )
    (kept,) = sd.persist(X @ arrays["V"])
    assert len(kept.dask.layers) == 1 and sd.compute() == ()


def test_changing_a_result_leaves_the_persisted_array_alone():
    (x, _, v), (X, _, V) = large()
    (kept,) = sd.persist(X @ V)
    sd.compute(kept)[0][:] = 0
    np.testing.assert_allclose(sd.compute(kept)[0], x @ v)
    assert not np.shares_memory(*sd.compute(X @ V, (X @ V).T))


def test_annotations_reach_the_fused_tasks(operands):
    with dask.annotate(priority=5, retries=2):
        product = operands[1]["X"] @ operands[1]["V"]
    (result,) = sd.optimize(product.sum())
    assert result.name.startswith("spores-") and result.dask.layers[result.name].annotations == {
        "priority": 5,
        "retries": 2,
    }


def test_a_planner_error_gives_a_warning_and_the_stock_graph(operands, monkeypatch):
    monkeypatch.setattr("spores_dask.execute.rewriting.solve", lambda problem: 1 / 0)
    array = operands[1]["X"] @ operands[1]["V"]
    with pytest.raises(ZeroDivisionError):
        sd.compute(array)
    with (
        dask.config.set({"spores.strict": False}),
        pytest.warns(sd.OptimizerWarning, match="ZeroDivisionError"),
    ):
        np.testing.assert_allclose(sd.compute(array)[0], operands[0]["X"] @ operands[0]["V"])


def test_limits_and_bad_options_are_explained(operands):
    array = (operands[1]["X"] @ operands[1]["V"]).sum()
    with dask.config.set({"spores.operator-limit": 3}):
        assert "operator-limit" in sd.explain(array).left_to_dask[array.name]
    with (
        dask.config.set({"spores.extraction": "best"}),
        pytest.raises(ValueError, match=r"spores\.extraction must be"),
    ):
        sd.compute(array)
    with dask.config.set({"spores.dense": "auto"}):
        small = operands[1]["U"] + 1
        assert sd.optimize(small)[0] is small and "too small" in str(sd.explain(small))


def test_explain_computes_nothing_and_escapes_names():
    X = da.map_blocks(lambda: 1 / 0, chunks=((500,) * 2, (400,)), meta=sparse.zeros((0, 0)))
    plan = sd.explain(X.T @ (X @ da.ones(400)), names={"<b>": X})
    assert "a guess" in str(plan) and "Σ_" in plan.relational()
    assert "<b>" not in plan._repr_html_() and "&lt;b&gt;" in plan._repr_html_() and '"<b>"' in plan.graph().source


def test_threads_plan_and_compile_at_once(operands):
    values, arrays = operands
    with as_if_large("always"), ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda n: sd.compute(((arrays["X"] - arrays["M"]) ** n).sum())[0], [2, 2, 3, 3])
        np.testing.assert_allclose(list(totals), [((values["X"] - values["M"]) ** n).sum() for n in (2, 2, 3, 3)])


KERNEL_SCRIPT = """
import sys, dask, numpy as np, scipy.sparse, spores_dask as sd
assert not {"egglog", "highspy", "sklearn"} & sys.modules.keys()
dask.config.set({"spores.kernels": "always", "spores.strict": True, "spores.cache-dir": sys.argv[1]})
assert sd.compute(sd.asarray(scipy.sparse.eye_array(9)) * 2)[0].data.sum() == 18
"""


def test_the_kernel_cache_is_shared_private_and_survives_damage(tmp_path):
    def run(folder, copies=1):
        processes = [subprocess.Popen([sys.executable, "-c", KERNEL_SCRIPT, folder]) for _ in range(copies)]
        assert [process.wait() for process in processes] == [0] * copies

    run(tmp_path, copies=2)
    compiled = list(tmp_path.rglob("spores_*.o"))
    assert compiled and (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    for path in compiled:
        path.write_bytes(b"damaged")
    run(tmp_path)
    (tmp_path / "file").touch()
    run(tmp_path / "file" / "cannot be made")


@pytest.mark.parametrize("text", ["A@v", "w@A", "A.T@(w*(A@v))", "(A*A+2*A).sum(0)", "np.exp(A).sum(1)", "2*A.T"])
@pytest.mark.parametrize("layout", ["rows", "grid"])
def test_dense_rows_that_lie_in_several_chunks(text, layout):
    rng = np.random.default_rng(0)
    values = {"A": rng.random((700, 900)), "w": rng.random(700), "v": rng.random(900)}
    arrays = {name: to_dask(value, 400, "numpy") for name, value in values.items()}
    with dask.config.set({"spores.layout": layout}):
        assert_optimized(eval(text, {"np": da, **arrays}), eval(text, {"np": np, **values}))
