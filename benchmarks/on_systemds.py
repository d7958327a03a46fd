"""The expressions on Apache SystemDS, the system that SPORES was built into: `pip install systemds`, and Java 17."""

import importlib.util
import math
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import scipy.io

from spores_dask.bench.cases import EPS, REG

EXPRESSIONS = {
    "als_loss": "as.matrix(sum((X - U %*% t(V))^2))",
    "als_gradient": "(U %*% t(V) - X) %*% V",
    "als_masked_gradient": f"((X != 0) * (U %*% t(V) - X)) %*% V + {REG} * U",
    "pnmf_update": f"U * ((X / (U %*% t(V) + {EPS})) %*% V) / colSums(V)",
    "pnmf_objective": "as.matrix(sum(U %*% t(V)) - sum(X * log(U %*% t(V) + 1)))",
    "glm_hessian_product": f"t(X) %*% (w * (X %*% v)) + {REG} * v",
    "glm_hessian_first": f"(t(X) * t(w)) %*% X %*% v + {REG} * v",
    "mlr_hessian_product": "t(X) %*% (P * (X %*% V) - P * rowSums(P * (X %*% V)))",
    "centred_power_step": "t(X - colMeans(X)) %*% ((X - colMeans(X)) %*% V)",
}
_ROUNDS, _WARM_ROUNDS, _LIMIT_SECONDS = 7, 2, 40
# An empty loop keeps SystemDS from moving work across it, and a factor that changes from hoisting the work.
_TIMING = """
{reads}
print(sum(X));
for (n in 1:{rounds}) {{
  {scaled}
  while (FALSE) {{}}
  start = time();
  while (FALSE) {{}}
  R = {expression};
  while (FALSE) {{}}
  print("round " + (time() - start) / 1e9 + " " + sum(R));
}}
"""


@contextmanager
def timer(data: Any) -> Iterator[Callable[[str, Any], float]]:
    """Yields a function of an expression's name and value. It gives NaN if SystemDS is absent or does not finish."""
    if (found := importlib.util.find_spec("systemds")) is None:
        yield lambda name, expected: math.nan
        return
    home = Path(str(found.origin)).parent
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save(folder, data)

        def seconds(name: str, expected: Any) -> float:
            script = _script(EXPRESSIONS[name], data)
            finished = [run for codegen in ("false", "true") if (run := _run(home, folder, script, codegen))]
            for _, total in finished:
                np.testing.assert_allclose(total, np.sum(expected), atol=1e-8 * np.abs(expected).sum())
            return min((elapsed for elapsed, _ in finished), default=math.nan)

        yield seconds


def _run(home: Path, folder: Path, script: str, codegen: str) -> tuple[float, float] | None:
    """The median of the warm rounds in one JVM, and the sum of the last one's result."""
    (folder / "job.dml").write_text(script)
    (folder / "conf.xml").write_text(f"<root><sysds.codegen.enabled>{codegen}</sysds.codegen.enabled></root>")
    heap = f"-Xmx{int(0.6 * psutil.virtual_memory().total) >> 20}m"
    java = ["java", heap, "--add-modules=jdk.incubator.vector", "-cp", f"{home}/SystemDS.jar:{home}/lib/*"]
    job = ["org.apache.sysds.api.DMLScript", "-f", "job.dml", "-exec", "singlenode", "-config", "conf.xml"]
    try:
        output = subprocess.run(java + job, cwd=folder, capture_output=True, timeout=_LIMIT_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return None
    rounds = re.findall(r"^round (\S+) (\S+)", output.decode(), re.MULTILINE)
    if len(rounds) < _ROUNDS:
        return None
    return statistics.median(float(seconds) for seconds, _ in rounds[_WARM_ROUNDS:]), float(rounds[-1][1])


def _save(folder: Path, data: Any) -> None:
    scipy.io.mmwrite(folder / "X.mtx", data.X)
    for name in "UVPwv":
        np.savetxt(folder / f"{ord(name)}.csv", getattr(data, name), "%.17g", ",")  # V and v may be one file name


def _script(expression: str, data: Any) -> str:
    used = {name: getattr(data, name) for name in "UVPwv" if re.search(rf"\b{name}\b", expression)}
    reads = [f'X = read("X.mtx", format="mm", rows={data.X.shape[0]}, cols={data.X.shape[1]});'] + [
        f'{name}0 = read("{ord(name)}.csv", format="csv", rows={len(value)}, cols={value.size // len(value)});'
        for name, value in used.items()
    ]
    scaled = " ".join(f"{name} = {name}0 * (1 + ({_ROUNDS} - n) / 100);" for name in used)
    return _TIMING.format(reads="\n".join(reads), rounds=_ROUNDS, scaled=scaled, expression=expression)
