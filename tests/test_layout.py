"""The rules of "The map" in CONTRIBUTING.md."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest
from fastcore.nbio import read_nb
from nbdev.process import NBProcessor
from nbdev.processors import hide_

from tools.manual import fold_source, show_imports

ROOT = Path(__file__).parents[1]
AREAS = ["_core", "_files", "_storage", "_readers", "_losses", "_clipping", "_privacy", "_run"]
REFERENCE, TUTORIALS = sorted(ROOT.glob("nbs/0*.ipynb")), sorted(ROOT.glob("nbs/tutorials/*.ipynb"))
MODULES = {
    ".".join(path.relative_to(ROOT / "jaxutils").with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in sorted(ROOT.glob("jaxutils/**/[a-z]*.py"))
}


def imported(source, module=""):
    """What `source` imports from the package, as paths such as `["_core", "checks", "warn"]`."""
    package = f"jaxutils.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source if "import" in source else "")):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = [resolve_name("." * node.level + (node.module or ""), package)] if hasattr(node, "level") else []
            paths = [".".join([*start, alias.name]).split(".") for alias in node.names]
            yield from (path[1:] for path in paths if path[0] == "jaxutils" and path[1:])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def broken_rules(modules):
    imports = {module: list(imported(source, module)) for module, source in modules.items()}

    def areas_behind(name, seen=()):
        """The area `name`, or those that the public module `name` needs."""
        if name in AREAS or name in seen:
            return {name} & set(AREAS)
        return {area for path in imports.get(name, []) for area in areas_behind(path[0], (*seen, name))}

    for module, paths in imports.items():
        own = module.partition(".")[0]
        later = set(AREAS[AREAS.index(own) :]) if own in AREAS else set()
        for path in paths:
            if any(map(is_private, path[1:])) or (path[0] != own and areas_behind(path[0]) & later):
                yield f"{module} imports {'.'.join(path)}"


def test_imports_go_one_way_and_take_only_shared_names():
    assert list(broken_rules(MODULES)) == []


@pytest.mark.parametrize(
    ("modules", "count"),
    [
        ({"training": "from ._core.checks import _helper"}, 1),
        ({"_core.rows": "def f():\n    from .._files import paths"}, 1),
        ({"_files.paths": "import jaxutils._run.history"}, 1),
        (
            {
                "_files.paths": "from ..cli import x",
                "cli": "from .config import x",
                "config": "from ._files.a import x",
            },
            1,
        ),
        (
            {
                "_run.a": "from .b import x\nfrom ..rng import x",
                "_run.b": "from .a import x",
                "rng": "from ._core import a",
            },
            0,
        ),
    ],
)
def test_a_broken_rule_is_found(modules, count):
    assert len(list(broken_rules(modules))) == count


def test_each_module_is_a_numbered_notebook_or_in_an_area():
    public = [re.sub(r"^\w+?_", "", path.stem) for path in REFERENCE]
    assert {module.partition(".")[0] for module in MODULES} == {*public, *AREAS}


def private_names(source):
    if source.startswith("%%writefile") and not source.partition("\n")[0].endswith(".py"):
        return []
    source = re.sub(r"^(\s*)[!%].*", r"\1pass", source, flags=re.M)  # shell commands and magics
    found = [".".join(path) for path in imported(source) if any(map(is_private, path))]
    return found + re.findall(r"\b(?:ju|jaxutils)\.(_[a-z]\w*)(?![\w.]* import)", source)


@pytest.mark.parametrize("path", [*REFERENCE, *TUTORIALS], ids=lambda path: path.stem)
def test_readers_are_shown_no_private_name(path):
    notebook = read_nb(path)
    if path in REFERENCE:
        # The cells that the site shows to run, with the import cell that it gathers.
        NBProcessor(nb=notebook, procs=[hide_, show_imports, fold_source]).process()
    assert [name for cell in notebook.cells if cell.cell_type == "code" for name in private_names(cell.source)] == []


def test_a_private_name_is_found():
    lines = ["from jaxutils._core.checks import warn", "from jaxutils.rng import _seed_key", "ju._core.checks.warn"]
    assert all(map(private_names, lines)) and not private_names("from jaxutils import fit, __version__\n!ls")
