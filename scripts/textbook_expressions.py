"""Runs the textbook expressions of the tests at 200,000 x 100,000 with a million entries, first call included."""

import resource
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
import spores_dask as sd
from tests.catalog.textbook import EXPRESSIONS, as_written, by_hand_names, operands

data, arrays = operands(200_000, 100_000, 1_000_000)
failures = 0
for name in sys.argv[1:] or EXPRESSIONS:
    start = time.perf_counter()
    expression = as_written(name, arrays)
    if (plan := sd.explain(expression, names=arrays)).cost_after > 60 or plan.left_to_dask:
        print(f"{name:28} NOT RUN\n{plan}")
        failures += 1
        continue
    (value,) = sd.compute(expression)
    seconds, expected = time.perf_counter() - start, eval(EXPRESSIONS[name][1], by_hand_names(data))
    right = np.allclose(value, expected, rtol=1e-8, atol=1e-8 * np.abs(expected).max())
    failures += not right
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name:28} {'right' if right else 'WRONG'} {seconds:6.2f} s, peak so far {peak:.1f} GiB", flush=True)
sys.exit(bool(failures))
