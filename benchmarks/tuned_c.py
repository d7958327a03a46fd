"""Steps beside tuned C, and float32 beside float64, within one run. `python -m benchmarks.tuned_c` prints them.

The C side has every advantage: padded and aligned factors, results allocated beforehand, and no scheduler.
"""

import ctypes
import os
import platform
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dask
import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench.cases import CASES, REG
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.io.arrays import as_rows

from . import environment

_IN_C = ["als_masked_gradient", "mlr_hessian_product", "glm_hessian_product"]
_TOLERANCES, _REPEATS = {"float64": 1e-9, "float32": 1e-3}, 11
_FLAGS = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC"]
_CACHE_LINE = 64


@environment.follows_scenario
class AgainstC:
    params, param_names, unit = (_IN_C, list(_TOLERANCES)), ("expression", "dtype"), "times"

    def setup_cache(self) -> dict[tuple[str, str], dict[str, float]] | str:
        """The seconds, or why there are none."""
        try:
            return dict(_beside_c())
        except _NoCompilerError as error:
            return str(error)

    def setup(self, rows: Any, name: str, dtype: str) -> None:
        if isinstance(rows, str):
            raise NotImplementedError(rows)  # which asv takes for a skip

    def track_over_c(self, rows: Any, name: str, dtype: str) -> float:
        return rows[name, dtype]["ours"] / rows[name, dtype]["C"]


@environment.follows_scenario
class Float32:
    """Under `spores.precision = "input"`."""

    params, param_names, unit = (environment.names("expressions"),), ("expression",), "times"

    def setup_cache(self) -> dict[str, float]:
        return dict(_beside_float64())

    def track_over_float64(self, ratios: dict[str, float], name: str) -> float:
        return ratios[name]


class _NoCompilerError(Exception):
    pass


def _beside_c() -> Iterator[tuple[tuple[str, str], dict[str, float]]]:
    for dtype, tolerance in _TOLERANCES.items():
        arrays = _arrays(dtype)
        for name, in_c in _c_calls(arrays, dtype).items():
            traced = _traced(name, arrays)
            if relative_error(traced(), in_c()) > tolerance:
                raise AssertionError(f"{name} differs from the result of C in {dtype}")
            yield (name, dtype), timed_in_turns({"C": in_c, "ours": traced}, _REPEATS)


def _beside_float64() -> Iterator[tuple[str, float]]:
    arrays = {dtype: _arrays(dtype) for dtype in _TOLERANCES}
    for name in environment.names("expressions"):
        calls = {dtype: _traced(name, operands) for dtype, operands in arrays.items()}
        if relative_error(calls["float32"](), calls["float64"]()) > _TOLERANCES["float32"]:
            raise AssertionError(f"{name} differs in float32")
        with threadpool_limits(1, user_api="blas"):
            seconds = timed_in_turns(calls, _REPEATS)
        yield name, seconds["float32"] / seconds["float64"]


def _arrays(dtype: str) -> dict[str, Any]:
    operands = environment.operands(for_stock=False)
    return {name: getattr(operands, name).astype(dtype).persist() for name in "XUVPwv"}


def _traced(name: str, arrays: dict[str, Any]) -> Callable[[], Any]:
    @sd.function
    def textbook(**operands: Any) -> Any:
        namespace: Any = SimpleNamespace(**operands)
        return CASES[name].expression(namespace)

    def run() -> Any:
        with dask.config.set({"spores.precision": "input"}):
            return sd.compute(textbook(**arrays))[0]

    return run


def _c_calls(arrays: dict[str, Any], dtype: str) -> dict[str, Callable[[], np.ndarray]]:
    X, d = as_rows(arrays["X"]), SimpleNamespace(**{name: arrays[name].compute() for name in "UVPwv"})
    (m, n), rank = X.shape, d.U.shape[1]
    library = _library(dtype, rank)
    bounds = np.searchsorted(X.indptr, np.linspace(0, X.nnz, CPU_COUNT + 1)).astype(ctypes.c_long)
    bounds[-1] = m
    csr = bounds, X.indptr.astype("i4"), np.pad(X.indices, (0, 64)).astype("i4"), X.data  # prefetching reads ahead
    U, V, P, rows, columns = map(_padded, (d.U, d.V, d.P, d.U, np.tile(d.V, (CPU_COUNT, 1))))
    vectors = np.tile(d.v, (CPU_COUNT, 1))

    def call(name: str, last: Any, *given: np.ndarray) -> np.ndarray:
        library.omp_set_num_threads(CPU_COUNT)
        getattr(library, name)(*(ctypes.c_void_p(array.ctypes.data) for array in (*csr, *given)), last)
        return given[-1]

    gradient = partial(call, _IN_C[0], ctypes.c_double(REG), U, V, rows)
    of_matrix = partial(call, _IN_C[1], ctypes.c_long(n), P, V, columns)
    of_vector = partial(call, _IN_C[2], ctypes.c_long(n), d.w, d.v, vectors)
    return {
        _IN_C[0]: lambda: gradient()[:, :rank],
        _IN_C[1]: lambda: of_matrix().reshape(CPU_COUNT, n, -1).sum(axis=0)[:, :rank],
        _IN_C[2]: lambda: of_vector().sum(axis=0) + REG * d.v,
    }


def _library(dtype: str, rank: int) -> Any:
    if (compiler := shutil.which(os.environ.get("CC", "gcc"))) is None:
        raise _NoCompilerError("there is no C compiler: install gcc, or name one in CC")
    os.environ["OMP_WAIT_POLICY"] = "passive"  # or its idle threads would spin while we run
    defines = [f"-DREAL={'float' if dtype == 'float32' else 'double'}", f"-DRANK={rank}"]
    wide = ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
    # Linked with -ffast-math, it would switch subnormal numbers off for the whole process.
    commands = [*_FLAGS, *wide, *defines, "-c", str(Path(__file__).with_suffix(".c"))], ["-shared", "-fopenmp", "c.o"]
    with tempfile.TemporaryDirectory() as folder:
        for arguments, made in zip(commands, ("c.o", "c.so"), strict=True):
            done = subprocess.run([compiler, *arguments, "-o", made], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise _NoCompilerError(f"{compiler} cannot build C with OpenMP: {done.stderr.strip()[:200]}")
        return ctypes.CDLL(f"{folder}/c.so")


def _padded(values: np.ndarray) -> np.ndarray:
    """With each row on whole cache lines."""
    width = -(-values[0].nbytes // _CACHE_LINE) * _CACHE_LINE
    memory = np.zeros(len(values) * width + _CACHE_LINE, np.uint8)
    rows = memory[-memory.ctypes.data % _CACHE_LINE :][: len(values) * width].view(values.dtype)
    rows = rows.reshape(len(values), -1)
    rows[:, : values.shape[1]] = values
    return rows


def main() -> None:
    if isinstance(rows := AgainstC().setup_cache(), str):
        print(f"Skipped C, because {rows}")
    else:
        for (name, dtype), row in rows.items():
            print(f"{name:22} {dtype}", *(f"{side} {1e3 * seconds:7.1f} ms " for side, seconds in row.items()))
        ratios = [row["ours"] / row["C"] for row in rows.values()]
        print(f"ours/C: geometric mean {statistics.geometric_mean(ratios):.2f}, most {max(ratios):.2f}")
    for name, ratio in _beside_float64():
        print(f"{name:22} float32/float64 {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
