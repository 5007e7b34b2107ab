"""The entry of each public name: what `show_doc` shows, and where on the site it stands.

`renderer` in pyproject.toml hands `Entry` to nbdev.
"""

import ast
import importlib
import inspect
import re
import textwrap
from functools import cache
from operator import attrgetter

from fastcore.docments import MarkdownRenderer
from nbdev.doclinks import NbdevLookup

import jaxutils
from jaxutils._modidx import d as index
from tools.docstrings import Argument, arguments


@cache
def addresses() -> dict[str, str]:
    """The address of each public name and method. It is on the public page that defines it, or else that offers it."""
    found = {}
    for module, symbols in index["syms"].items():
        if "._" in module:
            continue
        page = next(iter(symbols.values()))[0].partition("#")[0]
        for name in sorted(set(importlib.import_module(module).__all__) & set(jaxutils.__all__)):
            home = getattr(jaxutils, name).__module__
            if home != module and "._" not in home:
                continue
            own = vars(getattr(jaxutils, name))
            members = (f"{name}.{member}" for member, value in own.items() if not isinstance(value, property))
            methods = [member for member in members if f"{module}.{member}" in symbols]
            found |= {each: f"{page}#{each.lower()}" for each in [name, *methods] if "._" not in each}
    return found


class Links(NbdevLookup):
    """nbdev's links, for public names alone: those of the internals are common words, such as `run` and `Plan`."""

    def doc(self, sym: str) -> str | None:
        address = addresses().get(sym.removeprefix("ju.").removeprefix("jaxutils."))
        return address and f"/{address}"

    def link_line(self, line: str) -> str:
        """Headings, and names that are in a link already, stay as they are."""
        parts = re.split(r"(^#.*|\[[^\]]*\]\([^)]*\))", line)
        parts[::2] = map(super().link_line, parts[::2])
        return "".join(parts)


def _row(argument: Argument) -> str:
    """A name, its type as it is written, and its comment."""
    name = "*Returns*" if argument.name == "return" else f"<code>{argument.name}</code>".replace("*", r"\*")
    kind = ast.unparse(argument.annotation).strip("'") if argument.annotation else "Any"
    kind = "" if kind == "Any" else f' <small class="type">`{kind}`</small>'
    comment = f"<span>{argument.comment}</span>" if argument.comment else '<span class="unexplained"></span>'
    return f"- <span>{name}{kind}</span> {comment}"


class Entry(MarkdownRenderer):
    """The call, the summary, and each argument beside its comment, as the package has them."""

    def _repr_markdown_(self) -> str:
        if self.nm not in addresses():
            return super()._repr_markdown_()
        exported = attrgetter(self.nm)(jaxutils)
        source = textwrap.dedent(inspect.getsource(exported))
        given = arguments(ast.parse(source).body[0], source)
        names = {argument.name.lstrip("*") for argument in given}
        parameters = [p for p in inspect.signature(exported).parameters.values() if p.name in names]
        call = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        rows = "\n".join(_row(argument) for argument in given if argument.comment or argument.name != "return")
        paragraphs = inspect.getdoc(exported).split("\n\n")
        return "\n\n".join(
            [
                f"{'#' * self.title_level} `{self.nm}`",
                f'<div class="signature">\n\n```python\n{self.nm}{call}\n```\n\n</div>',
                *(p for p in paragraphs if not p.startswith(("Args:", "Attributes:", "Returns:"))),
                f'<div class="arguments">\n\n{rows}\n\n</div>' if rows else "",
            ]
        )
