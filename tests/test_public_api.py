"""The public names and signatures, held in public_api.txt. `python tests/test_public_api.py` writes that file anew.

A line of it that a release had may only gain arguments with defaults: see the promises in CONTRIBUTING.md.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import jaxutils as ju

RECORD = Path(__file__).with_name("public_api.txt")


def call(function):
    """The arguments' names, kinds, order and defaults. Annotations are left out, since no call depends on them."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature([p for p in parameters if p.name != "self"])))


def describe(name, thing):
    if not callable(thing):
        yield f"{name}: {type(thing).__name__}"
        return
    if not inspect.isclass(thing):
        yield f"{name}{call(thing)}"
        return
    own = vars(thing)
    constructed = dataclasses.is_dataclass(thing) or "__init__" in own or "_fields" in own
    bases = [base.__name__ for base in thing.__bases__ if base is not object and not base.__name__.startswith("_")]
    yield f"class {name}{call(thing) if constructed else ''}" + "".join(f" is a {base}" for base in bases)
    for member, value in sorted(own.items()):
        if member.startswith("_") and member not in ("__call__", "__iter__", "__next__"):
            continue
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield f"{name}.{member}{call(getattr(thing, member))}"


def homes():
    """The module that exports each name. The command's `main` is no part of the library."""
    names = [found.name for found in pkgutil.iter_modules(ju.__path__) if found.name[0] != "_" and found.name != "cli"]
    modules = [importlib.import_module(f"jaxutils.{name}") for name in names]
    return [(module, name) for module in modules for name in sorted(module.__all__)]


def public_api():
    return [f"{module.__name__}: {line}" for module, name in homes() for line in describe(name, getattr(module, name))]


def test_nothing_recorded_has_changed():
    changed = sorted(set(RECORD.read_text(encoding="utf-8").splitlines()) - set(public_api()))
    assert not changed, "Users' programs rely on these, which are gone or differ:\n" + "\n".join(changed)


def test_everything_public_is_recorded():
    new = sorted(set(public_api()) - set(RECORD.read_text(encoding="utf-8").splitlines()))
    assert not new, "Make these private, or record them with `python tests/test_public_api.py`:\n" + "\n".join(new)


def test_the_package_offers_what_its_modules_export():
    assert sorted(ju.__all__) == sorted({name for _, name in homes()})
    assert [name for module, name in homes() if getattr(ju, name) is not getattr(module, name)] == []


def test_a_description_shows_what_would_break_a_call():
    variants = [lambda a, b=1: 0, lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b: 0]
    assert len({line for variant in variants for line in describe("f", variant)}) == len(variants)


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
