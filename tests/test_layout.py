"""The import rule of CONTRIBUTING.md, and one meaning for each name."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC = [re.sub(r"^\w+?_", "", path.stem) for path in sorted(ROOT.glob("nbs/0*.ipynb"))]
MODULES = {
    ".".join(path.relative_to(ROOT / "jaxutils").with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in sorted(ROOT.glob("jaxutils/**/[a-z]*.py"))
}


def broken_rules(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (f"{module} imports {a.name} whole" for a in node.names if a.name.startswith("jaxutils"))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("jaxutils.")):
            package = module.split(".")[: -node.level] if node.level else []
            other = ".".join([*package, node.module.removeprefix("jaxutils.")])
            yield from (f"{module} imports {a.name} from {other}" for a in node.names if a.name.startswith("_"))


def test_modules_import_only_shared_names():
    assert [rule for module, source in MODULES.items() for rule in broken_rules(module, source)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("training", "from ._core.checks import _helper"),
    ],
)
def test_a_broken_rule_is_found(module, source):
    assert len(list(broken_rules(module, source))) == 1


def test_the_top_of_the_package_holds_only_public_modules():
    assert sorted(module for module in MODULES if "." not in module) == sorted(PUBLIC)
