"""The public names and their arguments, listed in public_api.txt. `python tests/test_public_api.py` writes it anew.

The list catches a name or an argument that is lost by accident. One that is dropped on purpose needs its upgrade step
in CHANGELOG.md: see the promises in CONTRIBUTING.md. New names, new arguments and defaults are free.
"""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import jaxutils as ju

RECORD = Path(__file__).with_name("public_api.txt")


def arguments(thing):
    """The names of the arguments in order, with a `*` before those that can only be given by name."""
    if not inspect.isfunction(getattr(thing, "__func__", thing)) and not (
        inspect.isclass(thing) and {"__init__", "_fields"} & vars(thing).keys()
    ):
        return []
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    named = [f"*{p.name}" for p in parameters if p.kind == p.KEYWORD_ONLY]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)] + named


def still_takes(now, before):
    placed = [name for name in before if name[0] != "*"]
    return now[: len(placed)] == placed and {n.lstrip("*") for n in before} <= {n.lstrip("*") for n in now}


def homes():
    """The modules that export each name. The command's `main` is no part of the library."""
    names = [found.name for found in pkgutil.iter_modules(ju.__path__) if found.name[0] != "_" and found.name != "cli"]
    modules = [importlib.import_module(f"jaxutils.{name}") for name in names]
    return [(module, name) for module in modules for name in sorted(module.__all__)]


def public_api():
    found = {}
    for module, name in homes():
        found[f"{module.__name__}.{name}"] = arguments(thing := getattr(module, name))
        for member, value in sorted(vars(thing).items()) if inspect.isclass(thing) else []:
            if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property | classmethod)):
                found[f"{module.__name__}.{name}.{member}"] = arguments(getattr(thing, member))
    return found


def test_nothing_recorded_is_lost():
    now, lines = public_api(), RECORD.read_text(encoding="utf-8").splitlines()
    recorded = {name: before for name, *before in map(str.split, lines)}
    assert [name for name, before in recorded.items() if name not in now or not still_takes(now[name], before)] == []


def test_the_package_offers_what_its_modules_export():
    assert sorted(ju.__all__) == sorted({name for _, name in homes()})
    assert [name for module, name in homes() if getattr(ju, name) is not getattr(module, name)] == []


@pytest.mark.parametrize(
    ("changed", "fine"),
    [
        (lambda a, b=2, new=0, *, d=0, c=1: 0, True),
        (lambda a, b=1, c=1: 0, True),
        (lambda b, a=1, *, c=1: 0, False),
        (lambda a, *, b=1, c=1: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_a_change_that_breaks_a_call_counts(changed, fine):
    assert still_takes(arguments(changed), arguments(lambda a, b=1, *, c=1: 0)) == fine


if __name__ == "__main__":
    lines = [" ".join([name, *given]) for name, given in public_api().items()]
    RECORD.write_text("\n".join(lines) + "\n", encoding="utf-8")
