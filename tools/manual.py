"""How a notebook becomes a page of the site. `doc_procs` in pyproject.toml runs these steps after nbdev's own.

Three of nbdev's steps are switched off there, and each has its replacement here:

- `exec_show_docs` runs every cell that holds an import, slow ones too. `show_entries` reads the exported package.
- `rm_export` drops the source and its imports. `show_imports` and `fold_source` keep what a reader needs of them.
- `add_links` would link the names of the internals. `link_names` links public ones.
"""

import ast
import importlib
import inspect
import itertools
import re
import subprocess
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import mk_cell, read_nb
from nbdev.process import Processor
from nbdev.showdoc import show_doc

import jaxutils
from tools.docstrings import Definition
from tools.entries import Links, addresses
from tools.notebooks import ROOT, command, exported_from
from tools.repository import file_address, repository, with_address

Import = ast.Import | ast.ImportFrom


def _statements(cell: Any) -> list[ast.stmt]:
    return (cell.parsed_() or []) if cell.cell_type == "code" else []


def _is_source(cell: Any) -> bool:
    """Whether a cell is part of the package. A reader may read it, but runs only the other cells."""
    return cell.cell_type == "code" and bool(cell.directives_.keys() & {"export", "exports", "exporti", "default_exp"})


def _module_name(nb: Any) -> str | None:
    """The module that a notebook exports."""
    return next((f"jaxutils.{c.directives_['default_exp']}" for c in nb.cells if "default_exp" in c.directives_), None)


def _folded(source: str, names: list[str], is_open: bool = False) -> Any:
    """A cell that shows `source`, which defines `names`."""
    summary = f"Source of {', '.join(f'<code>{name}</code>' for name in names)}" if names else "Source"
    start = f'<details class="source"{" open" * is_open}><summary>{summary}</summary>'
    return mk_cell(f"{start}\n\n````python\n{source}\n````\n\n</details>", "markdown", is_source=True)


def _borrowed_source(name: str) -> list[Any]:
    """The source of a public name that an internal page defines, as it is written there."""
    module = inspect.getmodule(getattr(jaxutils, name))
    if "._" not in module.__name__:
        return []
    return [
        _folded("\n".join(cell.source.split("\n")[first - 1 : node.end_lineno]), [name])
        for cell in read_nb(exported_from(Path(module.__file__))).cells
        if re.match(r"#\| *export", cell.source)
        for node in _statements(cell)
        if isinstance(node, Definition) and node.name == name
        for first in [min(part.lineno for part in [node, *node.decorator_list])]
    ]


def _asked_name(cell: Any) -> str | None:
    """The name in a `show_doc` cell, whether nbdev added the cell or the author did."""
    match _statements(cell):
        case [ast.Expr(ast.Call(ast.Name("show_doc"), [symbol, *_]))]:
            return ast.unparse(symbol)
    return None


def _entry(name: str, prose: str) -> Any:
    """The entry of `name`. It has no heading if the author wrote one, to put an introduction under it."""
    text = show_doc(attrgetter(name)(jaxutils), name=name, title_level=3 + name.count("."))._repr_markdown_()
    heading, rest = text.split("\n", 1)
    return mk_cell(rest if f"{heading}\n" in prose else text, "markdown", is_entry=True)


class show_entries(Processor):
    """Put a public name's entry, and those of its methods, in the place of its `show_doc` cell."""

    def begin(self) -> None:
        page, cells = self.nb.frontmatter_.get("output-file"), []
        here = [name for name, address in addresses().items() if address.startswith(f"{page}#")]
        here = here if Path(self.nb.path_).resolve().parent == ROOT / "nbs" else []
        prose = "\n".join(cell.source for cell in self.nb.cells)
        for added, run in itertools.groupby(self.nb.cells, lambda cell: cell.get("has_sd")):
            for cell in reversed(list(run)) if added else run:  # nbdev adds those of one cell last first
                asked = _asked_name(cell)
                if entries := [_entry(name, prose) for name in here if name.partition(".")[0] == asked]:
                    cells += entries + _borrowed_source(asked)
                elif not added:
                    cells.append(cell)
        for cell, name in itertools.product(cells, here):
            cell.source = cell.source.replace(f"### `{name}`\n", f"### `{name}` {{#{name.lower()} .api}}\n")
        self.nb.cells = cells


def _tidy(imports: list[str]) -> str:
    arguments = ["check", "--quiet", "--fix", "--select=I", "--stdin-filename=page.py"]
    text = "\n".join(imports)
    return subprocess.check_output([command("ruff"), *arguments], input=text, cwd=ROOT, encoding="utf-8").strip()


class name_module(Processor):
    """Say under the title which module a page exports."""

    def begin(self) -> None:
        if name := _module_name(self.nb):
            text = f"Private module `{name}`, which may change in any release" if "._" in name else f"Module `{name}`"
            self.nb.cells.insert(1, mk_cell(f"::: {{.module}}\n{text}\n:::", "markdown"))


class show_imports(Processor):
    """Begin a module's page with one cell that imports what its visible cells use, so that a copy of them runs."""

    def begin(self) -> None:
        cells, target = self.nb.cells, _module_name(self.nb)
        if target is None:
            return
        module = importlib.import_module(target)
        heads = [c for c in cells if _statements(c) and all(isinstance(s, Import) for s in _statements(c))][:2]
        shown = [s for c in cells if not _is_source(c) and c not in heads for s in _statements(c)]
        used = {node.id for statement in shown for node in ast.walk(statement) if isinstance(node, ast.Name)}
        lines = {name: [f"from {module.__name__} import {name}"] for name in self._source_names()}
        for statement in (s for c in cells if _is_source(c) or c in heads for s in _statements(c)):
            for alias in statement.names if isinstance(statement, Import) else []:
                alone = type(statement)(**vars(statement) | {"names": [alias]})
                lines.setdefault(alias.asname or alias.name.partition(".")[0], []).append(ast.unparse(alone))
        for name in {*lines, *module.__all__} & set(jaxutils.__all__):
            lines[name] = [f"from jaxutils import {name}"]
        used -= {statement.name for statement in shown if isinstance(statement, Definition)}
        note = "To run this page's cells, install the `dev` extra and start a new Python session."
        note = mk_cell(f"::: {{.imports}}\n{note}\n:::", "markdown")
        first = mk_cell(_tidy([line for name in used & lines.keys() for line in lines[name]]))
        place = next(i for i, cell in enumerate(cells) if cell.cell_type == "code")
        self.nb.cells = (
            cells[:place] + [note, first] * bool(first.source) + [c for c in cells[place:] if c not in heads]
        )

    def _source_names(self) -> set[str]:
        statements = [s for cell in self.nb.cells if _is_source(cell) for s in _statements(cell)]
        assigned = [n for s in statements if isinstance(s, ast.Assign | ast.AnnAssign) for n in ast.walk(s)]
        names = {n.id for n in assigned if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        return names | {s.name for s in statements if isinstance(s, Definition)}


def _defined(cell: Any) -> list[str]:
    """A cell's functions and classes, and any public name that it makes in another way."""
    statements = _statements(cell)
    names = [s.name for s in statements if isinstance(s, Definition)]
    others = [ast.unparse(s.targets[0]) for s in statements if isinstance(s, ast.Assign)]
    others += [inner.name for s in statements for inner in getattr(s, "body", []) if isinstance(inner, ast.ClassDef)]
    return list(dict.fromkeys(names + [name for name in others if name in jaxutils.__all__]))


class fold_source(Processor):
    """Show each exported definition after its entry: folded, or open under `exports` or `echo: true`."""

    def begin(self) -> None:
        cells: list[Any] = []
        waiting: list[Any] = []
        for cell in self.nb.cells:
            if not cell.get("is_entry"):
                cells, waiting = cells + waiting, []
            if not _is_source(cell):
                cells.append(cell)
                continue
            names, is_open = _defined(cell), bool(cell.directives_.keys() & {"exports", "echo"})
            if names or is_open:
                cell.remove_directives()
                waiting = [_folded(cell.source, names, is_open)]
        self.nb.cells = cells + waiting


def link_names(cell: Any) -> None:
    """Link public names in backticks to their entries."""
    if cell.cell_type == "markdown" and not cell.get("is_source"):
        cell.source = Links().linkify(cell.source)


class link_files(Processor):
    """Link a script beside the notebook to its copy on the site, and any file of the project to the repository."""

    def cell(self, cell: Any) -> None:
        if cell.cell_type == "markdown" and not cell.get("is_source"):
            cell.source = re.sub(r"\[([^]]*)\]\(([^)]*)\)|(`([\w./-]+)`)", self._link, cell.source)

    def _link(self, match: re.Match[str]) -> str:
        text, name = match[1] or match[3], match[2] or match[4] or ""
        path = Path(self.nb.path_).resolve().parent / name
        if re.fullmatch(r"\w+\.py", name) and path.is_file():
            path = path.relative_to(ROOT)
            return f"[{text}]({file_address(path.as_posix()) if repository() else _download(path)})"
        # Other bare names, such as README.md and pyproject.toml, often mean a file of the reader's.
        ours = re.fullmatch(r"\w+/[\w./-]+|CHANGELOG\.md|CONTRIBUTING\.md|settings\.ini", match[4] or "")
        return f"[{text}]({file_address(name)})" if ours and repository() and (ROOT / name).is_file() else match[0]


def _download(path: Path) -> str:
    """Where `finish_site` copies a file of `nbs/`. With a query, Quarto does not take it for a page."""
    return f"/notebooks/{path.relative_to('nbs').as_posix()}?download"


def plain_html(cell: Any) -> None:
    """Quarto takes any HTML output for a widget, and would load scripts for it from another host."""
    for data in (output["data"] for output in cell.get("outputs", []) if "text/html" in output.get("data", {})):
        data["text/markdown"] = ["```{=html}\n", "".join(data.pop("text/html")), "\n```"]


class place_page(Processor):
    """Give the page its place in the sidebar, and end it with the way to its notebook."""

    def begin(self) -> None:
        path = Path(self.nb.path_).resolve()
        if path.name[0].isdigit():  # 2_showing comes before 10_contract, and 01_ before 01a_
            names = [sibling.name for sibling in path.parent.glob("[0-9]*.ipynb")]
            names.sort(key=lambda name: (len(name) - len(name.lstrip("0123456789")), name))
            self.nb.cells[0].source = f"---\n{yaml.dump(self.nb.frontmatter_ | {'order': names.index(path.name)})}---\n"
        name = path.relative_to(ROOT).as_posix()
        copy, place = _download(Path(name)), f"`{name}` in a clone"
        if repository():
            place = f"[`{name}`]({file_address(name)}) in a clone of <{repository()}>"
        text = f"This page is a notebook. [Download it]({copy}){{download=''}}, or open {place} with `make jupyter`."
        if path.stem == "index" or path.parent.name not in ("nbs", "tutorials"):  # it may read the files around it
            text = f"This page is [a notebook]({copy}){{download=''}}. To run it, open {place} with `make jupyter`."
        self.nb.cells.append(mk_cell(f"::: {{.notebook}}\n{text}\n:::", "markdown"))


class name_repository(Processor):
    """Give the front page's install commands the repository's address."""

    def cell(self, cell: Any) -> None:
        if cell.cell_type == "markdown" and Path(self.nb.path_).resolve() == ROOT / "nbs/index.ipynb":
            cell.source = with_address(cell.source)
