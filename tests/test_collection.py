"""pytest-xdist stops before the first test unless all of its processes collect the same ids."""

import os
import subprocess
import sys
from pathlib import Path


def test_no_id_depends_on_time_or_chance():
    def ids(hash_seed):  # each takes seconds, so the clock differs too
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-p", "no:cacheprovider"],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith("tests/")]

    first = ids("1")
    assert len(first) > 100 and first == ids("2")
