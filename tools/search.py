"""The records of the search index. `nbs/search.js` puts the hits in order.

Quarto's own index has a record for each page and section, with all the source in it, and none for an entry.
"""

import copy
import html
import importlib
from collections.abc import Iterator
from typing import Any

from bs4 import BeautifulSoup, Tag

from jaxutils._modidx import d as index

Record = dict[str, Any]


def _text(part: Tag) -> str:
    return " ".join(part.get_text().split())


def _heading(section: Tag) -> str:
    return _text(section.find(["h2", "h3", "h4"]))


def spellings(name: str) -> list[str]:
    """The ways to write what `jaxutils` holds as `name`: a module, a public name or a method."""
    return [name, f"ju.{name}", f"jaxutils.{name}"]


def _full_names(name: str) -> list[str]:
    """`name` after each public module that offers it."""
    modules = [importlib.import_module(module) for module in index["syms"] if "._" not in module]
    offers = [module.__name__ for module in modules if name.partition(".")[0] in module.__all__]
    return [f"{module.removeprefix('jaxutils.')}.{name}" for module in offers]


def page_records(page: BeautifulSoup, whole: Record) -> Iterator[Record]:
    """In place of Quarto's record of a `whole` page, one for its opening, each section and each entry, the last first.

    Quarto heads a page's best hit with its `title`, and the others with their `section` alone, so each has one.
    """
    main, module = copy.copy(page.main), page.select_one(".module code")
    module = module and module.get_text()
    unsearched = ".source, .notebook, .module, .imports + .cell, .imports, .quarto-page-breadcrumbs, h1"
    if whole["href"].startswith("internals/"):
        whole, unsearched = whole | {"title": f"Internals: {whole['title']}"}, f"{unsearched}, .cell"
    for part in main.select(unsearched):
        part.extract()

    def record(part: Tag, **fields: Any) -> Record:
        # Even the opening has an anchor, or Quarto would list it above a better hit on its page.
        href = f"{whole['href']}#{part['id']}"
        return whole | {"objectID": href, "href": href, "text": html.escape(_text(part), quote=False), **fields}

    for section in reversed(main.select("section.api, section.level2, section.level3")):  # the inner ones first
        heading, outer = _heading(section), section.find_parent("section")
        section.extract().find(["h2", "h3", "h4"]).extract()
        if "api" in section["class"]:
            names = [each for name in [heading, *_full_names(heading)] for each in spellings(name)]
            yield record(section, title=heading, section=f"{module}.{heading}", names=names)
        else:
            yield record(section, section=f"{_heading(outer)}: {heading}" if outer else heading, names=[])
    names = spellings(module.removeprefix("jaxutils.")) if module else []
    yield record(main, section=module or "Introduction", names=names)
