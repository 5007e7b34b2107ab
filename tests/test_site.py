"""What happens to the site after Quarto, on a small page in Quarto's shape: finishing, search and the checks."""

import http.server
import json
import shutil
import subprocess
import threading
from collections import Counter

import pytest
from bs4 import BeautifulSoup

from tools import check_links, check_site, downloads, finish_site
from tools.notebooks import ROOT

ADDRESS = "https://example.org/us/it"
PAGE = """<div class="quarto-navbar-tools"></div><a class="sidebar-link" href="./index.html"></a>
<nav id="TOC"><ul class="collapse"><li><a href="#fit" id="toc-fit"><code>a_b</code></a></li></ul></nav>
<main id="top"><header id="title-block-header"><h1>Home</h1></header>
<div class="module">Module <code>jaxutils.training</code></div> Opening &lt;b&gt;.
<div class="imports">To run</div><div class="cell">import jax</div>
<section id="loop" class="level2"><h2>The loop</h2> Prose.
<section id="fit" class="api"><h3><code>fit</code></h3> Train. {}
<details class="source"><summary><code>fit</code></summary></details><div class="cell-code"></div></section>
<section id="limits" class="level3"><h3>Limits</h3> Few.</section></section>
<div class="notebook"><a download href="page.ipynb"></a></div></main><script src="./search.js"></script>"""
THEME = '}div.sourceCode{background-color:#f6f8fa}.code-copy-button>.bi::before{content:"x"}'
STYLE, COLOURS = "site_libs/bootstrap/bootstrap-1.min.css", "site_libs/quarto-html/quarto-syntax-highlighting-1.css"


def notebook(text):
    return json.dumps({"cells": [{"cell_type": "markdown", "source": [text]}]})


def table(*rows):
    head, *body = ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f"<table><thead><tr>{head.replace('td>', 'th>')}</tr></thead><tbody><tr>{body[0]}</tr></tbody></table>"


RATIOS = table(["Work", "Ours", "Peer", "Theirs", "Ratio"], ["A step " * 9, "1 ms", "a jitted loop", "2 ms", "0.5×"])
LONG_NAME = table(["Helper", "Why"], [f"<code>{'a_' * 20}</code>", "Prose. " * 20])


@pytest.fixture(autouse=True)
def no_repository(monkeypatch):
    monkeypatch.delenv("REPOSITORY_URL", raising=False)


def build(site, html=""):
    files = {
        "index.html": PAGE.format(html),
        "search.json": json.dumps([{"href": "index.html", "title": "Home", "section": ""}]),
        "page.ipynb": notebook("# Home"),
        STYLE: THEME,
        COLOURS: "code span.kw {\n  color: #b31d28;\n}",
        "search.js": "",
        "models.py": "",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text, encoding="utf-8")
    finish_site.finish(site)
    return BeautifulSoup((site / "index.html").read_bytes(), "html.parser")


def test_a_phone_gets_the_contents_and_every_column(tmp_path):
    page = build(tmp_path, RATIOS + LONG_NAME + table(["path", "bytes"], ["w", "12"]))
    assert str(page.select_one("header + .contents ul")) == (
        '<ul><li><a href="#fit"><code>a_<wbr/>b</code></a></li></ul>'
    )
    assert [table.get("class") for table in page("table")] == [["stacked"], ["stacked"], None]
    assert [cell["data-column"] for cell in page.select("[data-column]")] == ["Ours", "Peer", "Theirs", "Ratio"]


def test_each_entry_and_section_is_a_search_record_with_its_own_title(tmp_path):
    build(tmp_path)
    records = json.loads((tmp_path / "search.json").read_bytes())
    assert [(record["href"], record["title"], record["section"], record["text"]) for record in records] == [
        ("index.html#top", "Home", "jaxutils.training", "Opening &lt;b&gt;."),
        ("index.html#loop", "Home", "The loop", "Prose."),
        ("index.html#fit", "fit", "jaxutils.training.fit", "Train."),
        ("index.html#limits", "Home", "The loop: Limits", "Few."),
    ]
    assert {"fit", "ju.fit", "jaxutils.training.fit"} <= set(records[2]["names"])
    assert check_site.problems(tmp_path, ["mfu"]) == ["mfu has no entry"]


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_a_name_comes_first_and_internal_pages_last(tmp_path):
    build(tmp_path)
    noisy = {"title": "fit", "section": "ju.fit jaxutils.training few loop", "text": "ju.fit " * 9, "names": []}
    records = [noisy | {"href": "internals/a.html"}, noisy | {"href": "tutorial.html"}]
    records += json.loads((tmp_path / "search.json").read_bytes())
    expected = {
        **dict.fromkeys(["fit", "ju.fit", " JU.fit()", "training.fit"], "index.html#fit"),
        **dict.fromkeys(["training", "jaxutils.training"], "index.html#top"),
        **{"the loop": "index.html#loop", "few limits": "index.html#limits", "trainning": "a near miss"},
    }
    program = f"""
        const nearMiss = {{ item: {{ href: "a near miss" }} }};
        const window = {{ Fuse: class {{ add() {{}} search() {{ return [nearMiss]; }} }} }};
        {(ROOT / "nbs/search.js").read_text(encoding="utf-8")}
        const index = new window.Fuse();
        {json.dumps(records)}.forEach((record) => index.add(record));
        const hits = (query) => index.search(query, {{ limit: 9 }}).map((hit) => hit.item.href);
        console.log(JSON.stringify({json.dumps(list(expected))}.map(hits)));"""
    found = json.loads(subprocess.check_output(["node"], input=program.encode(), timeout=60))
    assert [hits[0] for hits in found] == list(expected.values())
    assert found[1] == ["index.html#fit", "tutorial.html", "internals/a.html"]


@pytest.mark.parametrize(
    ("address", "other"), [("", "`b` (`nbs/b.ipynb`)"), (ADDRESS, f"[`b`]({ADDRESS}/blob/main/nbs/b.ipynb)")]
)
def test_a_downloaded_notebook_needs_no_file_around_it(tmp_path, monkeypatch, address, other):
    monkeypatch.setenv("REPOSITORY_URL", address)
    kept = "## A `Run`, killed\n`rules[0](x)` [away](https://example.org/a.ipynb#b)\n```python\nf[0](x)\n```\n"
    (tmp_path / "nbs/tutorials").mkdir(parents=True)
    (tmp_path / "nbs/tutorials/models.py").write_text("x = 1")
    mended = "[up](#a-run-killed) [fit](#fit) [`b`](../b.ipynb#c)"
    (tmp_path / "nbs/tutorials/a.ipynb").write_text(notebook(kept + mended))
    downloads.copy_notebooks(tmp_path / "site", tmp_path)
    (cell,) = json.loads((tmp_path / "site/notebooks/tutorials/a.ipynb").read_bytes())["cells"]
    assert "".join(cell["source"]) == f"{kept}[up](#A-Run%2C-killed) fit {other}"
    assert (tmp_path / "site/notebooks/tutorials/models.py").read_text() == "x = 1"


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
        ('<section id="more"></section>', "fit has no example before the next heading"),
        ('<div class="cell-code"><pre class="python">jnp.pi</pre></div>', "its cells do not run: Undefined name `jnp`"),
        ("<pre>\n#| export\n</pre>", "a raw directive: #| export"),
        ("<pre>Traceback (most recent call last)</pre>", "a stack trace: Traceback (most recent call last)"),
        ("<pre>saved in /tmp/abc </pre>", "a path of the machine: /tmp/abc"),
        ('<div class="cell-output-stderr"></div>', "output on stderr under #fit"),
        ("<p><code>models.py</code></p>", "models.py is named and not linked"),
    ],
)
def test_the_check_finds_a_fault_of_a_page(tmp_path, html, fault):
    build(tmp_path, html)
    assert check_site.problems(tmp_path, ["fit"])[:1] == ([f"index.html: {fault}"] if fault else [])


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("index.html", 'class="source"', "", "fit shows no source"),
        ("index.html", 'class="module"', "", "it does not name its module"),
        ("index.html", 'class="contents"', "", "no table of contents on a phone"),
        ("index.html", "stacked", "", "a table too wide for a phone under #fit"),
        ("index.html", 'src="./search.js"', "", "its search does not load search.js"),
        ("page.ipynb", "# Home", "[a](a.ipynb)", "links [a](a.ipynb), which leads nowhere after a download"),
        ("page.ipynb", "# Home", "# Home\\n[a](#home)", "links [a](#home), which leads nowhere after a download"),
        ("search.json", '"ju.fit", ', "", "a search for ju.fit does not put index.html#fit first"),
        ("search.json", '["training", ', "[", "a search for training does not put index.html#top first"),
        ("search.json", ": Limits", "", "search hits with no title of their own: 'The loop'"),
        (COLOURS, "#b31d28", "#d73a49", "code in #d73a49 on #f6f8fa has a contrast of 4.30, under 4.5"),
        (STYLE, "}.code-copy", "}div:hover>.code-copy", "the copy button is hidden until a tap"),
    ],
)
def test_the_check_finds_what_the_build_left_out(tmp_path, file, old, new, fault):
    build(tmp_path, RATIOS)
    (tmp_path / file).write_text((tmp_path / file).read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    (found,) = check_site.problems(tmp_path, ["fit"])
    assert found.endswith(fault)


def test_with_an_address_the_site_must_lead_to_the_code(tmp_path, monkeypatch):
    build(tmp_path, f'<a href="{ADDRESS}/blob/main/gone.py"></a> <a href="{ADDRESS}/blob/main/LICENSE"></a>')
    monkeypatch.setenv("REPOSITORY_URL", ADDRESS)
    assert [fault.removeprefix("index.html: ") for fault in check_site.problems(tmp_path, [])] == [
        "no link to the repository",
        "a link to gone.py, which is not in the repository",
        f"no line `git clone {ADDRESS}`",
        f"no line `pip install git+{ADDRESS}`",
    ]
    build(tmp_path, f"<pre>git clone {ADDRESS}\npip install git+{ADDRESS}</pre>")
    assert check_site.problems(tmp_path, []) == []


def test_external_links_are_asked_for(tmp_path, monkeypatch, capsys):
    asked = Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked[self.path] += 1
            if self.path != "/silent":
                flaky = 503 if asked["/flaky"] == 1 else 200
                self.send_response(flaky if self.path == "/flaky" else int(self.path[1:4]))
                self.send_header("Location", "/200")
                self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("REPOSITORY_URL", f"{host}/404/us")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def check(*paths):
            (tmp_path / "index.html").write_text("".join(f'<a href="{host}/{p}"></a>' for p in paths), encoding="utf-8")
            check_links.check(tmp_path, pause=0)

        check("200#a", "200#b", "200/ε", "301", "403", "flaky", "404/us", "404/us/blob/main/a.py")
        assert asked == {"/200": 2, "/200/%CE%B5": 1, "/301": 1, "/403": 1, "/flaky": 2}
        assert f"not checked: {host}/403 (403) in index.html" in capsys.readouterr().out
        with pytest.raises(SystemExit, match="3 of 4 external links are broken"):
            check("200", "404", "500", "silent")
        assert f"broken: {host}/404 (404) in index.html" in capsys.readouterr().out
        server.shutdown()
