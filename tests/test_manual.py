"""The docstrings, the pages that nbdev hands to Quarto, the search index, and the check behind `make docs`."""

import inspect
import json
import subprocess
import sys
from operator import attrgetter

import pytest
from fastcore.nbio import mk_cell, read_nb
from nbdev.processors import FilterDefaults

import jaxutils as ju
from tools import check_site, docstrings, entries, finish_site, notebooks

REFERENCE = sorted(path.stem for path in notebooks.ROOT.glob("nbs/0*.ipynb"))


def cells_of(name):
    (path,) = notebooks.ROOT.glob(f"nbs/**/*{name}.ipynb")
    notebook = read_nb(path)
    FilterDefaults()(notebook)
    return notebook.cells


def text_of(name):
    return "\n".join(cell.source for cell in cells_of(name))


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
    inside, public = text_of("4_rows"), text_of("02_grads")
    assert "class Loss(" in inside and ".api}" not in inside
    assert public.count("{#loss .api}") == public.count("{#gradient .api}") == 1 and "unexplained" not in public


def test_entries_come_in_the_order_of_the_source():
    trees, checkpoints = text_of("00a_trees"), text_of("01b_checkpoints")
    assert trees.index("{#to_bf16 ") < trees.index("{#from_bf16 ") and trees.count("{#flatten_haiku_tree ") == 1
    assert checkpoints.index("{#checkpoints.save ") < checkpoints.index("{#checkpoints.restore ")


def test_a_name_that_two_modules_offer_has_its_entry_where_it_is_defined():
    assert entries.addresses()["global_norm"] == "arithmetic.html#global_norm"
    assert "{#global_norm " in text_of("00aa_arithmetic") and "{#global_norm " not in text_of("00a_trees")


def test_open_source_is_read_and_not_run():
    (cell,) = (cell for cell in cells_of("00aa_arithmetic") if "def _norm_jvp(" in cell.source)
    assert cell.cell_type == "markdown" and cell.source.startswith('<details class="source" open>')


def test_public_names_are_linked_once_and_others_never():
    text = "## `fit`\n`ju.Loss`, `Checkpoints.save`, `Plan` and [see `fit`](a.ipynb)"
    assert entries.Links().linkify(text).splitlines() == [
        "## `fit`",
        "[`ju.Loss`](/grads.html#loss), [`Checkpoints.save`](/checkpoints.html#checkpoints.save), `Plan` and "
        "[see `fit`](a.ipynb)",
    ]


def test_a_page_names_the_repository_only_if_it_is_told(monkeypatch):
    monkeypatch.delenv("REPOSITORY_URL", raising=False)
    alone = cells_of("first_run")[-1].source
    assert "(/notebooks/tutorials/first_run.ipynb?download)" in alone and "http" not in alone
    monkeypatch.setenv("REPOSITORY_URL", "https://example.org/us/it/")
    assert "(https://example.org/us/it/blob/main/nbs/tutorials/first_run.ipynb)" in cells_of("first_run")[-1].source


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCE)
def test_a_copy_of_the_visible_cells_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = [cell for cell in cells_of(name) if cell.cell_type == "code"]
    (tmp_path / "copy_of_page.py").write_text("\n".join(cell.source for cell in cells), encoding="utf-8")
    subprocess.run([sys.executable, "copy_of_page.py"], cwd=tmp_path, check=True, timeout=900)


PAGE = """<a class="sidebar-link" href="./index.html"></a>
<main id="top">Opening.
<section id="loop" class="level2"><h2>The loop</h2> Prose.
<section id="fit" class="api"><h3><code>fit</code></h3> Train. {}<details class="source">Source.</details></section>
</section>
<div class="notebook"><a download href="index.html"></a></div></main>"""


def build(site, html=""):
    (site / "index.html").write_text(PAGE.format(html))
    (site / "search.json").write_text(json.dumps([{"href": "index.html", "title": "Home", "section": ""}]))
    finish_site.write_search_index(site)


def test_a_name_in_the_margin_may_break_after_an_underscore(tmp_path):
    html = '<a href="#a_b" id="toc-a_b"><code>{}</code></a> <code>a_b</code>'
    (page := tmp_path / "index.html").write_text(html.format("a_b"))
    finish_site.wrap_names(tmp_path)
    assert page.read_text() == html.format("a_<wbr>b")


def test_an_entry_is_a_search_record_of_its_own(tmp_path):
    build(tmp_path)
    records = json.loads((tmp_path / "search.json").read_text())
    assert [(record["href"], record["title"], record["text"]) for record in records] == [
        ("index.html#top", "Home", "Opening."),
        ("index.html#loop", "Home", "Prose."),
        ("index.html#fit", "fit", "Train."),
    ]
    (tmp_path / "search.json").write_text(json.dumps(records[:2]))
    assert check_site.problems(tmp_path, ["fit", "mfu"]) == ["fit has no search record of its own", "mfu has no entry"]


@pytest.mark.parametrize(
    ("html", "fault"),
    [
        ('<a href="#fit"><code>fit</code></a> <a href="https://example.org/">away</a>', None),
        ('<a href="gone.html">x</a>', "a broken link to gone.html"),
        ('<a href="index.html#gone">x</a>', "a broken link to index.html#gone"),
        ('<a href="index.html"><code>fit</code></a>', "fit leads to index.html, not to its entry"),
        ('<img src="gone.png" alt="A plot">', "a broken link to gone.png"),
        ('<img src="index.html">', "a picture without alt text under #fit"),
        ('<section id="fit"></section>', "two sections are called #fit"),
        ('<div class="cell-code"><pre class="python">jnp.pi</pre></div>', "its cells do not run: Undefined name `jnp`"),
        ("<pre>\n#| export\n</pre>", "a raw directive: #| export"),
        ("<pre>Traceback (most recent call last)</pre>", "a stack trace: Traceback (most recent call last)"),
        ("<pre>saved in /tmp/abc </pre>", "a path of the machine: /tmp/abc"),
        ('<div class="cell-output-stderr"></div>', "output on stderr under #fit"),
    ],
)
def test_the_site_check(tmp_path, html, fault):
    build(tmp_path, html)
    assert check_site.problems(tmp_path, ["fit"]) == ([f"index.html: {fault}"] if fault else [])
