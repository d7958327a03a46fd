"""The gate: its intervals, its verdicts on two runs, and a user's repository under `--against` and asv."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pandas
import pytest
import scipy.stats
from sklearn import decomposition, ensemble, linear_model, model_selection, pipeline, preprocessing

import spores_dask as sd
from spores_dask.bench import checkouts, intervals, turns
from spores_dask.bench.answers import differences, fingerprint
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
        (lambda row: row.update(answer=fingerprint([np.ones(2)])), "changed its shape", ["answer"]),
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


NOISE = np.random.default_rng(0).random((400, 500), "f4")
Fit = dataclasses.make_dataclass("Fit", ["weights"])


def with_cell(value):
    changed = NOISE.copy()
    changed[5, 7] = value
    return changed


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (None, None, ""),
        ({"a": 1.0, "b": 2.0}, {"b": 2.0, "a": 1.0}, ""),
        ({"b", "a"}, {"a", "b"}, ""),
        (NOISE, NOISE + (NOISE[::-1] - 0.5) / 20_000, ""),
        (scipy.sparse.eye_array(3, dtype=int), np.eye(3, dtype=int), ""),
        (NOISE, with_cell(NOISE[5, 7] + 0.02), "the answer changed by"),
        (NOISE, with_cell(np.nan), "NaN or infinity in other cells"),
        (with_cell(np.inf), with_cell(-np.inf), "NaN or infinity in other cells"),
        (with_cell(np.nan), with_cell(-np.nan), ""),
        (np.ma.masked_equal([1.0, 2.0], 2), np.ma.masked_equal([1.0, 3.0], 3), ""),
        (np.ma.array([1.0, 0.0]), np.ma.masked_equal([1.0, 0.0], 0), "the answer.mask"),
        (np.array([0.3], object), np.array([0.1 + 0.2], object), ""),
        (np.rec.fromarrays([[1.0], [2.0]]), np.rec.fromarrays([[1.0], [3.0]]), "the answer['f1'] changed"),
        (pandas.Series({("a", 1): 1.0}), pandas.Series({("a", 2): 1.0}), "the answer.index has other values"),
        (pandas.Series([[1, 2], [3]]), pandas.Series([[1], [2, 3]]), "the answer.lengths has other values"),
        (pandas.Series([np.array([0.3]), []]), pandas.Series([[0.1 + 0.2], []]), ""),
        (pandas.Timestamp("2020"), pandas.Timestamp("2021"), "has other values"),
        (NOISE, NOISE[::-1], "the answer changed by"),
        (np.ones(3), np.ones(3, "f4"), "float64 > float32"),
        (10**12, 10**12 + 1, "has other values"),
        (1 + 2j, 2 + 1j, "the answer.real changed"),
        ({"a": 1.0, "b": 2.0}, {"b": 1.0, "a": 2.0}, "the answer['a'] changed"),
        (pandas.DataFrame({"a": [1.0]}), pandas.DataFrame({"b": [1.0]}), "lost ['a'] and gained ['b']"),
        (Fit(np.ones(2)), Fit(np.zeros(2)), "the answer['weights'] changed"),
    ],
)
def test_an_answer_is_compared_by_name_type_and_cell(before, after, said):
    old, new = stored(), stored()
    old["rows"][0] |= {"answer": fingerprint([before]), "tolerance": 1e-4}
    new["rows"][0] |= {"answer": fingerprint([after]), "tolerance": 0.9}  # which must not loosen the gate
    (change,) = changes = compare(old, new)
    assert change.regressions == ["answer"] * bool(said) and said in as_text(old, new, changes)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (linear_model.LinearRegression(), lambda X, y: (X, y + 1)),
        (ensemble.RandomForestRegressor(1, max_depth=1, random_state=0), lambda X, y: (X, -y)),
        (pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()), lambda X, y: (2 * X, y)),
        (model_selection.GridSearchCV(linear_model.Ridge(), {}, cv=2), lambda X, y: (X, -y)),
        (decomposition.PCA(2), lambda X, y: (X[:, ::-1], y)),
        (sd.models.GLM(), lambda X, y: (X[:, ::-1], y)),
    ],
)
def test_a_model_of_other_data_is_another_answer_and_rounding_is_not(model, change):
    cells = np.random.default_rng(0).random((30, 5))
    X, y = np.hsplit(cells - cells.mean(axis=0), [4])
    fits = (X, y[:, 0]), (X + 1e-15, y[:, 0] + 1e-15), change(X, y[:, 0])
    first, rounded, other = (fingerprint([model.fit(*data)]) for data in fits)
    assert not list(differences(first, rounded, 1e-5, True)) and list(differences(first, other, 1e-5, True))


def test_a_model_that_shows_nothing_of_its_fit_is_refused():
    with pytest.raises(TypeError, match="Return its predictions"):
        fingerprint([ensemble.HistGradientBoostingClassifier(max_iter=1).fit([[0], [1]], [0, 1])])


def test_an_acceptance_names_one_benchmark_and_one_measure():
    gate = Gate.parse([], ["fit", "*:time", "a:b:left"])
    assert gate.accepts("fit", "left") and gate.accepts("a:b", "left") and gate.accepts("a:b", "time")
    assert not gate.accepts("fit:large", "left") and not gate.accepts("a:time", "left")


def test_a_new_benchmark_runs_after_those_that_are_compared():
    old, new = (dict.fromkeys(names, "custom") for names in (["gone", "kept"], ["new", "kept"]))
    assert bench_gate._chosen([], True, [old, new]) == ["kept", "gone", "new"]


@pytest.mark.parametrize("case", ["renamed", "failed before", "all new"])
def test_against_a_revision_what_cannot_be_compared_has_to_be_accepted(case):
    old, new = stored(), stored()
    name = new["rows"][0]["name"] = old["rows"][0]["name"] = "fit[rank 2]"
    old["rows"] = {
        "renamed": [old["rows"][0] | {"name": "fit[rank 1]"}],
        "failed before": [{"name": name, "suite": "custom", "failed": "No such file"}],
        "all new": [],
    }[case]
    strict = compare(old, new, Gate(is_strict=True))
    (missing,) = (change.name for change in strict if change.regressions == ["missing"])
    assert as_markdown(old, new, strict).startswith("### Benchmarks: The gate fails, 1 missing on one side")
    for gate in Gate(), Gate.parse([], [f"{missing}: missing"])._replace(is_strict=True):
        changes = compare(old, new, gate)
        assert not any(change.regressions for change in changes)
        assert "Nothing was compared" in as_text(old, new, changes)


def test_a_change_that_makes_the_sides_agree_passes():
    old, new = stored(), stored()
    old["rows"][0] |= {"agrees": False, "wrong": ["optimized"]}
    assert not compare(old, new, Gate(is_strict=True))[0].regressions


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
    Path("newer.py").write_text("import team\nassert 'map_blocks' in open(team.__file__).read()")
    before, out = files(), tmp_path_factory.mktemp("out") / "gate"
    arguments = ["--include=mine.py", "--include=newer.py", "--repeats=1", "--time-limit=1", f"--out={out}"]
    assert main(["bench", "--against=HEAD~1", *arguments]) == 1
    assert files() == before
    summary = out.with_suffix(".md").read_text()
    assert re.search(r"\| `errors` \|.*\*\*REGRESSION: .*left", summary) and "\n+left to Dask" in summary
    assert "accepted (tasks)" in summary
    old, new = (load_run(f"{out}-{age}.json") for age in ("old", "new"))
    assert (old["commit"], new["commit"]) == (git("rev-parse", "HEAD~1"), git("rev-parse", "HEAD") + "+changes")


def test_a_summary_does_not_outlive_its_comparison():
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("gate.md").write_text("No regression")
    with pytest.raises(KeyboardInterrupt):
        bench_gate._hold(SimpleNamespace(run=interrupt, runs=[]), None, "gate")
    assert "did not finish" in Path("gate.md").read_text()


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def checked_out(root, folder):
    checkouts.check_out(root, "HEAD", folder)
    checkouts.lend_untracked(root, folder)
    return folder


def test_a_checkout_neither_writes_to_untracked_files_nor_takes_them_for_its_modules(
    repository, tmp_path, tmp_path_factory, monkeypatch
):
    write({"src/lib.py": ""})
    commit(PLANNED)
    write({"src/lib/__init__.py": "", "team/__init__.py": "", "src/team/_version.py": "", "data/big": "0" * 2000})
    monkeypatch.setattr(checkouts, "_COPIED_FILE", 1000)
    before, checkout = files(), checked_out(tmp_path, tmp_path_factory.mktemp("checkout"))
    write({checkout / "data/A.txt": "other", checkout / "data/cache": "new"})
    assert files() == before and (checkout / "data/big").is_symlink()
    assert [(checkout / name).exists() for name in ("src/lib", "team", "src/team/_version.py")] == [False, False, True]


@pytest.mark.parametrize("listing", [{"RECORD": "lab/__init__.py,,\n"}, {"top_level.txt": "lab\n"}])
def test_a_package_that_was_installed_from_the_repository_comes_from_the_checkout(
    repository, tmp_path, tmp_path_factory, listing
):
    write({"src/python/lab/__init__.py": "", "build/lib/lab/__init__.py": ""})
    commit(PLANNED)
    sys.path.append(str(site := tmp_path_factory.mktemp("site")))
    metadata = listing | {"METADATA": "Name: lab\n", "direct_url.json": json.dumps({"url": tmp_path.as_uri()})}
    write({site / "lab/__init__.py": ""} | {site / "lab-1.dist-info" / name: text for name, text in metadata.items()})
    checkout = checked_out(tmp_path, tmp_path_factory.mktemp("checkout"))
    paths = checkouts.import_paths(tmp_path, checkout)
    assert str(checkout / "src/python") in paths and str(checkout / "build/lib") not in paths


def test_a_module_that_was_compiled_from_other_sources_is_refused(repository, tmp_path, tmp_path_factory, monkeypatch):
    write({"src/fast.c": "old"})
    commit(PLANNED)
    write({"src/fast.so": ""})
    checkout = checked_out(tmp_path, tmp_path_factory.mktemp("checkout"))
    monkeypatch.setitem(sys.modules, "fast", SimpleNamespace(__file__=str(checkout / "src/fast.so")))
    checkouts.check_imports(tmp_path, checkout)
    write({"src/fast.c": "new"})
    with pytest.raises(ImportError, match=r"compiled in the working tree.*src/fast\.c"):
        checkouts.check_imports(tmp_path, checkout)


def test_a_trailer_names_a_benchmark_with_spaces(repository):
    commit(DEFEATED, "Change\n\nBench-Accept: my fit:tasks, other\nBench-Accept: third")
    assert checkouts.trailers(Path(), "HEAD~1", "Bench-Accept") == ["my fit:tasks", "other", "third"]


def test_a_shallow_clone_does_not_revive_an_old_acceptance(repository, tmp_path, monkeypatch, capsys):
    commit(DEFEATED, "Change\n\nBench-Accept: errors")
    git("branch", "topic")
    commit(PLANNED)
    git("branch", "base")
    git("clone", "--quiet", "--depth=1", "--no-single-branch", "--branch=topic", tmp_path.as_uri(), "clone")
    monkeypatch.chdir("clone")
    assert main(["bench", "--against=origin/base"]) == 2 and "--unshallow" in capsys.readouterr().err


@pytest.mark.parametrize(("second", "said"), [("X*v", "Several benchmarks are called 'X*v'"), ("X@v", "call both")])
def test_two_benchmarks_of_one_name_are_refused(repository, capsys, second, said):
    lines = (f"benchmark(lambda: 1, name={name!r})\n" for name in ("X*v", second))
    write({"twice.py": "from spores_dask.bench import benchmark\n" + "".join(lines)})
    assert main(["bench", "--init", "--include", "twice.py"]) == 2 and said in capsys.readouterr().err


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
    Path("asv.conf.json").write_text(edited := Path("asv.conf.json").read_text().replace("1800", "900"))
    assert main(["bench", "--include", "mine.py", "--init", "--repeats", "2", "--overwrite"]) == 0
    assert Path("asv.conf.json").read_text() == edited
    assert str(Path.cwd()) not in Path("asv.conf.json").read_text() + Path("asv_benchmarks/__init__.py").read_text()
    git("add", "asv.conf.json", "asv_benchmarks")
    home = tmp_path_factory.mktemp("home")
    (home / ".asv-machine.json").write_text(json.dumps({"here": {"machine": "here"}, "version": 1}))
    variables = os.environ | {"HOME": str(home)}
    said = asv("continuous", "--machine", "here", "--show-stderr", "HEAD~1", "HEAD")
    assert re.search(r"\| \+ +\| 0 +\| 1 .*errors.track_steps_left", said) and "speedup" not in said, said
