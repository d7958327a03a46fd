"""Imports run one way, as the contributor's page lists them."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import spores_dask

ROOT = Path(__file__).parents[1]


def imports():
    """The package's own modules that each of them imports, inside functions too."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("spores_dask/**/*.py")}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level):
            source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            named = [source, *(f"{source}.{alias.name}" for alias in node.names)]
            found[name] |= {
                *named,
                *(f"{package}.__init__" for package in named[bool(not node.module) :]),
            } & paths.keys()
    return found


def test_no_module_imports_itself_by_way_of_others():
    assert list(TopologicalSorter(imports()).static_order())  # which raises on a cycle


def test_imports_follow_the_documented_order():
    table = (ROOT / "docs" / "contributing.md").read_text().split("## Layout")[1].split("##")[0]
    order = ["__main__", "__init__", *re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))]
    for name, sources in imports().items():
        for source in sources:
            assert order.index(name.split(".")[1]) <= order.index(source.split(".")[1]), f"{name} imports {source}"


def test_the_models_need_only_public_names_files_and_solvers():
    for path in [*ROOT.glob("spores_dask/models/*.py"), *ROOT.glob("spores_dask/evaluation/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("spores_dask") for alias in node.names), path.name
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), f"spores_dask.{path.parent.name}")
                package, folder, *_ = *source.split("."), ""
                if package == "spores_dask" and folder not in ("models", "evaluation", "solvers", "io"):
                    private = {alias.name for alias in node.names} - set(spores_dask.__all__)
                    assert not private, f"{path.name} imports {private} from {source}"
