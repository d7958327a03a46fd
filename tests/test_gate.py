"""The gate: its intervals, its verdicts on two runs, and a user's repository under `--against` and asv."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.stats

from spores_dask.bench import checkouts, intervals, turns
from spores_dask.bench.answers import fingerprint
from spores_dask.bench.cases import CASES
from spores_dask.bench.comparison import Gate, compare
from spores_dask.bench.results import load_run, save_run, verdict
from spores_dask.bench.summaries import as_markdown, as_text
from spores_dask.cli import bench_gate
from spores_dask.cli.main import main
from spores_dask.io.files import ReadOptions

FORMATS = Path(__file__).parent / "formats"


def stored():
    """A run with one row, called `loss`, whose times are steady."""
    run = load_run(FORMATS / "bench-v4.json")
    row = run["rows"][0]
    row["optimized"]["seconds"] = row["baseline"]["seconds"] = [1.0, 1.01, 0.99, 1.02, 0.98]
    row["reference"] = [1.0] * 5
    return run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(CASES)
    yield
    CASES.clear()
    CASES.update(before)


def test_the_interval_is_yuens():
    old, new = np.random.default_rng(0).lognormal(0, [[0.1], [0.3]], (2, 20))
    expected = scipy.stats.ttest_ind(np.log(new), np.log(old), equal_var=False, trim=0.15).confidence_interval(0.99)
    assert intervals.unpaired(old, new)[1:] == pytest.approx(np.exp(expected))


def scaled(factor, key="seconds"):
    return lambda side: side.update({key: [factor * seconds for seconds in side[key]]})


def optimized(**fields):
    return lambda row: row["optimized"].update({key: change(row["optimized"][key]) for key, change in fields.items()})


@pytest.mark.parametrize(
    ("change", "said", "regressions"),
    [
        (lambda row: None, "no slower", []),
        (lambda row: scaled(1.15)(row["optimized"]), "1.15 (1.11 to 1.19) times as long", ["time"]),
        (lambda row: scaled(0.8)(row["optimized"]), "faster", []),
        (lambda row: [scaled(1.3)(row["optimized"]), scaled(1.3, "reference")(row)], "undecided", []),
        (optimized(seconds=lambda _: [0.5, 1, 2, 3]), "undecided", []),
        (optimized(seconds=lambda _: [9]), "undecided", []),
        (optimized(tasks=lambda n: n + 1), "tasks: 1 > 2", ["tasks"]),
        (optimized(passes=lambda n: n + 1), "passes over the data: 1 > 2", ["passes"]),
        (optimized(passes=lambda n: n - 1), "passes over the data: 1 > 0", []),
        (optimized(predicted=lambda seconds: 1.02 * seconds), "predicted cost", ["cost"]),
        (optimized(planned_bytes=lambda n: n + 8), "bytes that the plans move", ["bytes"]),
        (optimized(bytes_moved=lambda n: 10**7), "bytes moved", ["bytes"]),
        (optimized(allocated=lambda n: 10**8), "allocated memory", ["memory"]),
        (optimized(peak_memory=lambda n: 2 * n), "resident memory", ["memory"]),
        (optimized(peak_memory=lambda n: int(1.2 * n), allocated=lambda n: 2 * n), "no slower", []),
        (optimized(left=lambda _: ["why"]), "newly left to Dask: why", ["left"]),
        (lambda row: row["baseline"].update(seconds=[90, 100]), "stock Dask is slower", []),
        (lambda row: row.update(baseline={"skipped": "too slow"}), "> too slow", []),
        (lambda row: row["outline"].append("s9 = 1"), "+s9 = 1", []),
        (lambda row: row.update(answer=fingerprint([np.ones(2)])), "shape changed", ["answer"]),
        (lambda row: row.update(answer=fingerprint([np.array(1.0)])), "the answer changed", ["answer"]),
        (lambda row: row["checksums"].update(X="1"), "other values in X", ["data"]),
        (lambda row: row.update(agrees=False, wrong=["baseline"]), "DIFFER: stock Dask is wrong", ["failure"]),
    ],
)
def test_a_change_is_named_and_judged_and_can_be_accepted(change, said, regressions):
    old, new = stored(), stored()
    change(new["rows"][0])
    (found,) = changes = compare(old, new)
    assert found.regressions == regressions
    assert said in as_text(old, new, changes) and said in as_markdown(old, new, changes)
    for measure in regressions:
        for accepted, passes in (("loss", True), (f"*:{measure}", True), (f"other:{measure}", False)):
            assert bool(compare(old, new, Gate.parse([], [accepted]))[0].regressions) != passes


@pytest.mark.parametrize(
    ("fields", "regressions"),
    [
        ({"tasks": 41, "bytes_moved": 3 * 10**6}, []),
        ({"planned_tasks": 31}, ["tasks"]),
        ({"tasks": 74, "bytes_moved": 10**7}, ["tasks", "bytes"]),
    ],
)
def test_on_a_cluster_the_plans_counts_are_exact_and_the_measured_ones_have_slack(fields, regressions):
    old, new = stored(), stored()
    usual = {"tasks": 37, "planned_tasks": 30, "bytes_moved": 480_000, "planned_bytes": 5 * 10**6}
    old["rows"][0]["optimized"] |= usual
    new["rows"][0]["optimized"] |= usual | fields
    assert compare(old, new)[0].regressions == regressions


def test_a_threshold_can_be_set_and_a_bad_one_is_refused():
    old, new = stored(), stored()
    optimized(tasks=lambda n: 2 * n, peak_memory=lambda n: int(1.3 * n))(new["rows"][0])
    assert compare(old, new, Gate.parse(["tasks=100%", "memory=20%"], []))[0].regressions == ["memory"]
    for thresholds, accepted in (["tasks=10"], []), (["speed=1%"], []), ([], ["loss:speed"]):
        with pytest.raises(ValueError, match="is not"):
            Gate.parse(thresholds, accepted)


@pytest.mark.parametrize("field", ["threads", "workers", "processor", "target", "operands"])
def test_unlike_runs_are_refused(capsys, field):
    save_run(run := stored(), "old.json")
    (run["rows"][0] if field == "operands" else run)[field] = 64
    save_run(run, "new.json")
    assert main(["bench", "--compare", "old.json", "new.json"]) == 2
    assert re.search(f"not alike.*{field}.*64", capsys.readouterr().err)


def test_a_run_of_format_version_3_is_compared_on_what_it_has():
    old, new = load_run(FORMATS / "bench-v3.json"), stored()
    new |= {"target": "local", "threads": 2}
    new["rows"][0] |= {key: old["rows"][0][key] for key in ("name", "operands", "answer")}
    new["rows"][0]["optimized"] |= old["rows"][0]["optimized"] | {"tasks": 50, "predicted": 9.0}
    assert compare(old, new)[0].regressions == ["tasks"]


def test_a_users_text_is_code_in_markdown():
    old, new = stored(), stored()
    old["rows"][0]["name"] = new["rows"][0]["name"] = "a|`<b>@all"
    new["rows"][0]["outline"].append("```\n# heading")
    text = as_markdown(old, new, compare(old, new))
    assert "| `` a\\|`<b>@all `` |" in text and "````diff\n" in text and "\n# heading" not in text


def contest(monkeypatch, slowdowns, noise, rng):
    """The verdict on simulated processes. In the nth pair of them, the new one takes `slowdowns[n]` times as long."""

    class Simulated:
        has_ended = False

        def __init__(self, age):
            self.factor = left.pop(0) if age == "new" else 1

        def open(self):
            return {"loss": "custom"}

        def ask(self, method, _):
            if method == "turn":
                clock.append(self.factor * rng.lognormal(0, noise) * (1 + 4 * (rng.random() < 0.05)))
                return clock[-1]
            run = json.loads(text)
            return run["rows"][0] if method == "row" else run | {"rows": []}

        def close(self):
            pass

    left, clock, reported, text = list(slowdowns), [], [], json.dumps(stored())
    monkeypatch.setattr(turns, "Process", Simulated)
    monkeypatch.setattr(turns, "monotonic", lambda: len(clock))
    held = turns.Contest(["old", "new"], Gate(), limit=600)
    held.run(lambda listed: ["loss"], reported.append)
    assert compare(*held.runs) == reported
    return reported[0].trend


@pytest.mark.parametrize("noise", [0.02, 0.2])
def test_turns_tell_15_percent_from_nothing_through_noise_and_outliers(monkeypatch, noise):
    rng = np.random.default_rng(0)
    assert {contest(monkeypatch, [1] * 3, noise, rng) for _ in range(20)} == {"no slower"}
    assert sum(contest(monkeypatch, [1.15] * 3, noise, rng) == "slower" for _ in range(20)) >= 18


def test_one_slow_process_raises_no_alarm_and_too_much_noise_stays_undecided(monkeypatch):
    rng = np.random.default_rng(0)
    found = [contest(monkeypatch, slowdowns, 0.01, rng) for slowdowns in ([1.3, 1, 1], [1.3, 1, 1.3], [1.3, 1.3])]
    assert found == ["no slower", "slower", "slower"]
    assert contest(monkeypatch, [1.07] * 3, 1.0, rng) == "undecided"


def test_every_option_for_reading_reaches_the_other_processes(monkeypatch):
    Path("r.csv").write_text("1,2,3\n")
    monkeypatch.setattr(bench_gate, "two_dasks", lambda options, scenario, *_: given.append(scenario))
    given = []
    main(["bench", "--data", "r.csv", "--no-comments", "--keep-na", "--columns", "0", "1", "--dask", "1.0", "2.0"])
    passed = json.loads(json.dumps(given[0]._asdict()))["reading"]
    assert ReadOptions(**passed) == ReadOptions(columns=[0, 1], comments=False, keep_na=True)


CHANGING = """
import os, sys
from beside import load
from spores_dask.bench import benchmark_on

IS_OLD = sys.prefix.endswith("old")

@benchmark_on(load)
def drifts(d):
    print("a benchmark may print")
    return (d.A if IS_OLD else d.A * d.A).sum()

@benchmark_on(load)
def breaks(d):
    return d.A.sum() if IS_OLD else d.B.sum()

@benchmark_on(load)
def crashes(d):
    return d.A.sum() if IS_OLD else os._exit(9)
"""


def test_two_dasks_are_compared_on_a_users_file(capsys, monkeypatch):
    """pip finds the version that it is asked for among our packages, and so installs nothing."""
    monkeypatch.setenv("DASK_SPORES__DENSE", "always")
    Path(name := "-my $(touch hacked); file.py").write_text(CHANGING)
    Path("beside.py").write_text("import numpy\ndef load(): return {'A': numpy.full((9, 4), 2.0)}")
    arguments = ["custom", f"--include={name}", "--repeats=1", "--time-limit=1", "--out=run"]
    assert main(["bench", *arguments, "--dask", dask.__version__, sys.executable]) == 1
    said = capsys.readouterr().out
    assert re.search(r"drifts .*REGRESSION: answer", said) and "the plan changed" in said
    assert re.search(r"breaks .*REGRESSION: failure", said) and "AttributeError" in said and "exit code 9" in said
    assert [verdict(row) for row in load_run("run-old.json")["rows"]] == ["agree"] * 3 and not Path("hacked").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dask", "2025.5.1", "2026.1.0; touch hacked"], "is neither a version of Dask"),
        (["--dask", "1999.1.1", "2025.5.1"], "pip cannot install Dask 1999.1.1"),
        (["--dask", "true", "2025.5.1"], "true is not a Python"),
        (["--dask", "2025.5.1", "2026.1.0", "--scheduler", "cluster.json"], "one version of Dask"),
        (["--against", "HEAD"], "not a git repository"),
        (["--init"], "--init needs the file"),
        (["--accept", "als_loss"], "apply to a comparison"),
    ],
)
def test_a_bad_request_is_named(capsys, arguments, cause):
    assert main(["bench", "als_loss", *arguments]) == 2
    assert cause in capsys.readouterr().err and not list(Path().iterdir())


MINE = """
import numpy as np
from spores_dask.bench import benchmark_on
from team import total

def load():
    return {"A": np.loadtxt("data/A.txt")}

@benchmark_on(load)
def errors(d):
    return total(d.A)
"""
PLANNED = "def total(A):\n    return (A.T @ A).sum()\n"
DEFEATED = PLANNED.replace("(A.T @ A)", "(A.T @ A).map_blocks(lambda block: block)")


def git(*arguments):
    return checkouts.git(Path(), "-c", "user.name=A", "-c", "user.email=a@example.org", *arguments)


def commit(source, message="Change"):
    Path("src/team/__init__.py").write_text(source)
    git("add", "src", ".gitignore")
    git("commit", "--quiet", "--message", message)


@pytest.fixture
def repository(monkeypatch):
    """Its package is under src, its data is ignored, and its file of benchmarks is not committed."""
    monkeypatch.setenv("DASK_SPORES__DENSE", "always")
    for name in ("src/team", "data"):
        Path(name).mkdir(parents=True)
    Path(".gitignore").write_text("data/\n")
    Path("mine.py").write_text(MINE)
    np.savetxt("data/A.txt", np.ones((9, 4)))
    git("init", "--quiet")
    commit(PLANNED)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_against_compares_a_revisions_own_code_and_leaves_the_repository_alone(repository, tmp_path_factory):
    commit(PLANNED + "# a comment\n", "Change\n\nBench-Accept: errors:tasks, errors:time")
    Path("src/team/__init__.py").write_text(DEFEATED)
    before, out = files(), tmp_path_factory.mktemp("out") / "gate"
    assert (
        main(["bench", "--include=mine.py", "--against=HEAD~1", "--repeats=1", "--time-limit=1", f"--out={out}"]) == 1
    )
    assert files() == before
    summary = out.with_suffix(".md").read_text()
    assert re.search(r"\| `errors` \|.*\*\*REGRESSION: .*left", summary) and "\n+left to Dask" in summary
    assert "accepted (tasks)" in summary
    old, new = (load_run(f"{out}-{age}.json") for age in ("old", "new"))
    assert (old["commit"], new["commit"]) == (git("rev-parse", "HEAD~1"), git("rev-parse", "HEAD") + "+changes")


def test_a_revision_that_imports_the_working_tree_is_refused(repository, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "team", type(sys)("team"))
    sys.modules["team"].__file__ = str(tmp_path / "src/team/__init__.py")
    with pytest.raises(ImportError, match="team came from the working tree"):
        checkouts.check_imports(tmp_path, tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="is not a commit"):
        checkouts.commit_of(tmp_path, "--output=hacked")


def test_after_init_asv_tracks_a_users_commits(repository, tmp_path_factory, capsys):
    def asv(*arguments):
        done = subprocess.run([sys.executable, "-m", "asv", *arguments], env=variables, capture_output=True, text=True)
        assert "failed" not in done.stdout and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    commit(DEFEATED)
    assert main(["bench", "--include", "mine.py", "--init", "--repeats", "2"]) == 0
    assert main(["bench", "--include", "mine.py", "--init"]) == 2 and "exists already" in capsys.readouterr().err
    assert str(Path.cwd()) not in Path("asv.conf.json").read_text() + Path("asv_benchmarks/__init__.py").read_text()
    git("add", "asv.conf.json", "asv_benchmarks")
    home = tmp_path_factory.mktemp("home")
    (home / ".asv-machine.json").write_text(json.dumps({"here": {"machine": "here"}, "version": 1}))
    variables = os.environ | {"HOME": str(home)}
    said = asv("continuous", "--machine", "here", "--show-stderr", "HEAD~1", "HEAD")
    assert re.search(r"\| \+ +\| 0 +\| 1 .*errors.track_steps_left", said) and "speedup" not in said, said
