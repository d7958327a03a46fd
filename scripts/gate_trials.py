"""Tries the gate and the history as a team would use them, in a new repository. Exits with 1 if a trial misses.

    python scripts/gate_trials.py [--same 40] [--planted 10] [--commits 10]

- `--against HEAD` on an unchanged tree may raise one alarm in 40.
- It has to catch a slowdown of 15% in 8 of 10. The slowdown changes no count, so only the times can show it.
- `asv find` has to name the one commit in 10 that defeats the optimizer.

Every other comparison runs beside a process that keeps a core busy, in bursts of random length.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BENCHMARKS = """
import numpy as np
import scipy.sparse
from pipeline import column_errors
from spores_dask.bench import benchmark_on

def operands():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((4000, 1000), density=0.05, rng=rng)
    return {"X": X, "U": rng.random((4000, 16)), "V": rng.random((1000, 16))}

@benchmark_on(operands)
def errors(d):
    return column_errors(d.X, d.U, d.V)
"""
PIPELINE = """
import time
import spores_dask as sd

SLOWDOWN = 0

def column_errors(X, U, V):
    began = time.perf_counter()
    (errors,) = sd.compute(((X - (U @ V.T)) ** 2).sum(axis=0))
    end = time.perf_counter() + SLOWDOWN * (time.perf_counter() - began)
    while time.perf_counter() < end:
        pass
    return errors
"""
SLOWER = PIPELINE.replace("SLOWDOWN = 0", "SLOWDOWN = 0.15")
DEFEATED = PIPELINE.replace("(U @ V.T)", "(U @ V.T).map_blocks(lambda block: block)")
BUSY = """
import random, time
while True:
    end = time.perf_counter() + random.expovariate(1)
    while time.perf_counter() < end:
        pass
    time.sleep(random.expovariate(10))
"""
BENCH = (sys.executable, "-m", "spores_dask", "bench", "--include", "mine.py")
ASV = (sys.executable, "-m", "asv")


class Repository:
    def __init__(self, home: Path) -> None:
        self.folder = home / "team"
        self.folder.mkdir()
        who = {
            f"GIT_{role}_{part}": "team@example.org" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
        }
        self.variables = os.environ | who | {"HOME": str(home)}  # where asv keeps its description of the machine
        self.run("git", "init", "--quiet")
        (self.folder / "mine.py").write_text(BENCHMARKS)
        self.commit(PIPELINE)

    def run(self, *command: str, allowed: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        if done.returncode not in allowed:
            sys.exit(f"{' '.join(command)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def commit(self, pipeline: str) -> str:
        (self.folder / "pipeline.py").write_text(pipeline)
        self.run("git", "add", "mine.py", "pipeline.py")
        self.run("git", "commit", "--quiet", "--message", "Change the pipeline")
        return self.run("git", "rev-parse", "HEAD").stdout.strip()


@contextmanager
def busy(wanted: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", BUSY if wanted else ""])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def alarms(repository: Repository, title: str, pipeline: str, count: int) -> int:
    """How often the gate fails a working tree that has this pipeline."""
    (repository.folder / "pipeline.py").write_text(pipeline)
    verdicts, failed = Counter[str](), 0
    for trial in range(count):
        began = time.perf_counter()
        with busy(trial % 2 == 1):
            done = repository.run(*BENCH, "--against", "HEAD", allowed=(0, 1))
        line = re.findall(r"^errors: .*", done.stderr, re.MULTILINE)[-1]
        load = "busy" if trial % 2 else "quiet"
        print(f"{title} {trial + 1}, {load}, {time.perf_counter() - began:.0f} s: {line}", flush=True)
        verdicts[line.rpartition("), ")[2]] += 1
        failed += done.returncode
    print(f"{title}: {failed} of {count} failed the gate. {json.dumps(verdicts)}", flush=True)
    return failed


def finds_the_bad_commit(repository: Repository, count: int) -> bool:
    bad, began = count * 2 // 3, time.perf_counter()
    commits = [repository.commit(f"{DEFEATED if n >= bad else PIPELINE}# {n}\n") for n in range(count)]
    repository.run(*BENCH, "--init")
    repository.run(*ASV, "machine", "--yes")
    said = repository.run(*ASV, "find", f"HEAD~{count}..HEAD", "errors.track_time").stdout
    found = re.findall(r"Greatest regression found: (\w+)", said)[0]
    print(f"asv find names {found}, and the bad commit is {commits[bad][:8]} ({time.perf_counter() - began:.0f} s)")
    return commits[bad].startswith(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, count in (("same", 40), ("planted", 10), ("commits", 10)):
        parser.add_argument(f"--{name}", type=int, default=count)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        repository = Repository(Path(home))
        passed = [
            alarms(repository, "unchanged", PIPELINE, options.same) <= options.same / 40,
            alarms(repository, "15% slower", SLOWER, options.planted) >= 0.8 * options.planted,
            not options.commits or finds_the_bad_commit(repository, options.commits),
        ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
