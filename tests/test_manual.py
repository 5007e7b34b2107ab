"""The docstrings, and the pages that nbdev hands to Quarto."""

import inspect
import re
import subprocess
import sys
from functools import cache
from operator import attrgetter

import pytest
from fastcore.nbio import mk_cell, new_nb, read_nb
from nbdev.process import NBProcessor
from nbdev.processors import FilterDefaults

import jaxutils as ju
from tools import docstrings, entries, manual, notebooks, repository

REFERENCE = sorted(path.stem for path in notebooks.ROOT.glob("nbs/0*.ipynb"))
ADDRESS = "https://example.org/us/it"


class Steps(FilterDefaults):
    def procs(self):  # `clean_magics` reads pyproject.toml twice for each cell, which is most of a page's time
        return [step for step in super().procs() if step.__name__ != "clean_magics"]


@cache
def cells_of(name, address=""):
    (path,) = notebooks.ROOT.glob(f"nbs/{name}.ipynb")
    notebook = read_nb(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPOSITORY_URL", address)
        Steps()(notebook)
    return notebook.cells


def text_of(name, address=""):
    return "\n".join(cell.source for cell in cells_of(name, address))


def test_help_explains_every_argument():
    for name in entries.addresses().keys() - {"main_config", "BaseParser"}:
        symbol = attrgetter(name)(ju)
        lines = [line.strip().lstrip("*") for line in inspect.getdoc(symbol).splitlines()]
        for argument in inspect.signature(symbol).parameters.keys() - {"self"}:
            assert any(line.startswith(f"{argument}: ") for line in lines), f"{argument} of {name}"


def test_a_comment_reaches_the_docstring_whatever_it_holds():
    source = '''class A:
    "One."

    def f(
        self,
        sep="#",  # A \\n or """
        *rest,  # More
    ) -> int:  # A count
        "Two."

    def g(self, x) -> int:  # Only the result
        "Three."
'''
    cell, found = mk_cell(source), {}
    cell.directives_ = {"export": ""}
    docstrings.write_arguments(cell)
    exec(cell.source, found)
    assert [inspect.getdoc(symbol) for symbol in (found["A"], found["A"].f, found["A"].g)] == [
        "One.",
        'Two.\n\nArgs:\n    sep: A \\n or """\n    *rest: More\n\nReturns:\n    A count',
        "Three.\n\nReturns:\n    Only the result",
    ]


def test_a_class_from_the_core_has_its_entry_on_the_public_page():
    inside, public = text_of("internals/core/*_rows"), text_of("02_grads")
    assert "class Loss(" in inside and ".api}" not in inside
    assert public.count("{#loss .api}") == public.count("{#gradient .api}") == 1 and "unexplained" not in public
    entry = public[public.index("{#loss .api}") : public.index("{#gradient .api}")]
    assert "Source of <code>Loss</code>" in entry and "class Loss(NamedTuple):" in entry and "Attributes:" not in entry
    assert "Module `jaxutils.grads`" in public and "Private module `jaxutils._core.rows`" in inside


def test_a_public_name_that_is_no_plain_definition_has_its_source():
    summaries = re.findall("<summary>.*</summary>", text_of("00_config"))
    assert {"main_config", "BaseParser"} <= set(re.findall(r"<code>(\w+)", "".join(summaries)))


def test_entries_come_in_the_order_of_the_source():
    trees, checkpoints = text_of("00a_trees"), text_of("01b_checkpoints")
    assert trees.index("{#to_bf16 ") < trees.index("{#from_bf16 ") and trees.count("{#flatten_haiku_tree ") == 1
    assert checkpoints.index("{#checkpoints.save ") < checkpoints.index("{#checkpoints.restore ")


def test_a_name_that_two_modules_offer_has_its_entry_where_it_is_defined():
    assert entries.addresses()["global_norm"] == "arithmetic.html#global_norm"
    assert "{#global_norm " in text_of("00aa_arithmetic") and "{#global_norm " not in text_of("00a_trees")


def test_open_source_is_read_and_not_run():
    notebook = new_nb([mk_cell("#| exports\ndef _shown(): ..."), mk_cell("#| export\ndef _folded(): ...")])
    NBProcessor(nb=notebook, procs=[manual.fold_source]).process()
    assert [(cell.cell_type, cell.source.partition("<summary>")[0]) for cell in notebook.cells] == [
        ("markdown", '<details class="source" open>'),
        ("markdown", '<details class="source">'),
    ]


def test_public_names_are_linked_once_and_others_never():
    text = "## `fit`\n`ju.Loss`, `Checkpoints.save`, `Plan` and [see `fit`](a.ipynb)"
    assert entries.Links().linkify(text).splitlines() == [
        "## `fit`",
        "[`ju.Loss`](/grads.html#loss), [`Checkpoints.save`](/checkpoints.html#checkpoints.save), `Plan` and "
        "[see `fit`](a.ipynb)",
    ]


def test_the_front_page_names_the_repository_only_if_it_is_told():
    alone, told = text_of("index"), text_of("index", f"{ADDRESS}.git")
    assert "(/notebooks/index.ipynb?download)" in alone and "git clone" not in alone and "/blob/" not in alone
    assert f'```sh\ngit clone {ADDRESS}\ncd it\npip install ".[demo]"\n```' in told and "git+URL" not in told
    assert f"\npip install git+{ADDRESS}\n" in told and f' @ git+{ADDRESS}"' in told
    assert f"({ADDRESS}/blob/main/nbs/index.ipynb)" in told and f"({ADDRESS}/blob/main/CHANGELOG.md)" in told


@pytest.mark.parametrize("given", ["example.org/us/it", "git@example.org:us/it.git", "https://me:token@example.org/it"])
def test_an_address_that_no_page_could_link_is_refused_and_not_shown(given, monkeypatch):
    monkeypatch.setenv("REPOSITORY_URL", given)
    with pytest.raises(SystemExit, match="must be a web address") as error:
        repository.repository()
    assert given not in str(error.value)


def test_a_benchmark_links_its_models():
    assert "[`models.py`](/notebooks/benchmarks/models.py?download)" in text_of("benchmarks/opacus")
    assert f"[`models.py`]({ADDRESS}/blob/main/nbs/benchmarks/models.py)" in text_of("benchmarks/opacus", f"{ADDRESS}/")


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCE)
def test_a_copy_of_the_visible_cells_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = [cell for cell in cells_of(name) if cell.cell_type == "code"]
    (tmp_path / "copy_of_page.py").write_text("\n".join(cell.source for cell in cells), encoding="utf-8")
    subprocess.run([sys.executable, "copy_of_page.py"], cwd=tmp_path, check=True, timeout=900)
