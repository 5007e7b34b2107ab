"""Check a built site: python -m tools.check_site FOLDER. It follows no link that leaves the site."""

import itertools
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup, Tag

from tools.downloads import LOCAL_LINK, anchors, markdown_parts
from tools.finish_site import is_wide
from tools.notebooks import ROOT, command
from tools.repository import file_address, repository
from tools.search import Record, spellings

FAULTY_TEXT = {
    "a raw directive": r"^\s*(# ?\| ?(export|hide|slow|default_exp|echo|eval|output|fig-alt)|:::).*",
    "a stack trace": r"Traceback \(most recent call last\)",
    "a path of the machine": r"(?<![\w.])/(tmp|root|home|Users|work|var/folders)/\S+|\S+/site-packages/\S+",
}
FAULTY_ELEMENTS = {
    "output on stderr": ".cell-output-stderr",
    "an error as output": ".cell-output-error",
    "a terminal's colours, whose contrast is not ours to set": ".ansi-escaped-output",
    "an argument without a comment": ".unexplained",
    "a picture without alt text": "main img:not([alt]), main img[alt='']",
}


def visible_code(page: BeautifulSoup) -> str:
    """The Python that a reader gets by copying a page's cells, from the top."""
    cells = [block.get_text() for block in page.select(".cell-code pre.python")]
    return "\n".join(cell for cell in cells if not cell.startswith("%%"))


def _content_faults(page: BeautifulSoup) -> Iterator[str]:
    """What no reader should see, and cells that would not run."""
    for kind, selector in FAULTY_ELEMENTS.items():
        for element in page.select(selector):
            yield f"{kind} under #{(element.find_parent('section') or {}).get('id', '')}"
    text = page.get_text()
    for kind, pattern in FAULTY_TEXT.items():
        yield from (f"{kind}: {match[0].strip()}" for match in re.finditer(pattern, text, re.MULTILINE))
    ids = Counter(section.get("id") for section in page.select("section"))
    yield from (f"two sections are called #{name}" for name, count in ids.items() if count > 1)
    if not page.select(".notebook a[download]"):
        yield "no link to its notebook"
    lint = [command("ruff"), "check", "--isolated", "--select=F821", "--exit-zero", "--output-format=json", "-"]
    for found in json.loads(subprocess.check_output(lint, input=visible_code(page).encode())):
        yield f"its cells do not run: {found['message']}"


def _entry_faults(page: BeautifulSoup) -> Iterator[str]:
    """Entries with no source or no example, and entries of no module. Several in a row may share an example."""
    entries, defined = page.select("section.api"), {code.get_text() for code in page.select(".source > summary code")}
    if entries and not page.select(".module code"):
        yield "it does not name its module"
    for entry in entries:
        name = entry.code.get_text()
        if name.partition(".")[0] not in defined:
            yield f"{name} shows no source"
        after = (tag for tag in entry.next_elements if isinstance(tag, Tag))
        after = itertools.takewhile(lambda tag: tag.name != "section" or "api" in tag.get("class", []), after)
        if "." not in name and not any("cell-code" in tag.get("class", []) for tag in after):
            yield f"{name} has no example before the next heading"


def _phone_faults(page: BeautifulSoup) -> Iterator[str]:
    """What a screen of 390 px would not show."""
    if len(page.select("#TOC a")) > len(page.select("main .contents a")):
        yield "no table of contents on a phone"
    for table in page.select("main table:not(.stacked)"):
        if is_wide(table):
            yield f"a table too wide for a phone under #{(table.find_parent('section') or {}).get('id', '')}"


def _repository_faults(name: str, page: BeautifulSoup) -> Iterator[str]:
    """Where a page does not lead to the code, although the address is known."""
    links = [link["href"] for link in page.select("a[href]")]
    if repository() not in links:
        yield "no link to the repository"
    for file in (link.removeprefix(file_address()) for link in links if link.startswith(file_address())):
        if not (ROOT / unquote(file)).is_file():
            yield f"a link to {file}, which is not in the repository"
    if name == "index.html":
        lines = [line for block in page.select("pre") for line in block.get_text().splitlines()]
        wanted = [f"git clone {repository()}", f"pip install git+{repository()}"]
        yield from (f"no line `{line}`" for line in wanted if line not in lines)


def _download_faults(path: Path, page: BeautifulSoup) -> Iterator[str]:
    """Links that need the files around the downloaded notebook, and scripts beside it that the page does not link."""
    for link in page.select(".notebook a[download]"):
        copy = path.parent / unquote(urlsplit(link["href"]).path)
        if not copy.is_file():
            continue  # a broken link
        notebook = json.loads(copy.read_bytes())
        for found in (found for lines in markdown_parts(notebook) for found in LOCAL_LINK.finditer("".join(lines))):
            if found[1] is not None and (found[2] or found[3] not in anchors(notebook).values()):
                yield f"its notebook links {found[0]}, which leads nowhere after a download"
        scripts = {script.name for script in copy.parent.glob("*.py")}
        for code in page.select("main :not(a, pre) > code"):
            if code.get_text() in scripts:
                yield f"{code.get_text()} is named and not linked"


def _link_faults(path: Path, page: BeautifulSoup, ids: Mapping[Path, set[str]], names: list[str]) -> Iterator[str]:
    """Links that lead nowhere, and public names that lead to another place than their entry."""
    for element in page.select("[href], [src]"):
        link = element.get("href") or element.get("src", "")
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        name = element.get_text().removeprefix("ju.")
        if not target.exists() or (url.fragment and target in ids and unquote(url.fragment) not in ids[target]):
            yield f"a broken link to {link}"
        elif element.code and name in names and url.fragment != name.lower():
            yield f"{name} leads to {link}, not to its entry"


def contrast(one: str, other: str) -> float:
    """WCAG 2's contrast ratio of two colours, written as `#rgb` or `#rrggbb`."""

    def luminance(colour: str) -> float:
        digits = colour[1:] if len(colour) > 4 else "".join(2 * digit for digit in colour[1:])
        values = [byte / 255 for byte in bytes.fromhex(digits)]
        red, green, blue = (v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in values)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    darker, lighter = sorted(map(luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


def _style_faults(site: Path) -> Iterator[str]:
    """In each theme: code that is too faint on its background, and a copy button that waits for a pointer."""
    for theme in site.glob("site_libs/bootstrap/bootstrap-*.min.css"):
        rules, is_dark = theme.read_text(encoding="utf-8"), "-dark-" in theme.name
        background = re.findall(r"\}div\.sourceCode\{background-color:(#\w+)", rules)[-1]
        for sheet in site.glob("site_libs/quarto-html/quarto-syntax-highlighting-*.css"):
            colours = re.findall(r"\scolor: (#\w+)", sheet.read_text(encoding="utf-8"))
            for colour in sorted(set(colours)) if ("-dark-" in sheet.name) == is_dark else []:
                if (ratio := contrast(colour, background)) < 4.5:
                    yield f"code in {colour} on {background} has a contrast of {ratio:.2f}, under 4.5"
        if not re.search(r"\}[^{}:]*\.code-copy-button>\.bi::before\{content:", rules):
            yield "the copy button is hidden until a tap"


def _search_faults(records: list[Record], homes: Mapping[str, str]) -> Iterator[str]:
    """`search.js` puts first the record whose `names` hold the query. `homes` has the address that each name needs."""
    for name, home in homes.items():
        for query in spellings(name):
            if [record["href"] for record in records if query in record["names"]] != [home]:
                yield f"a search for {query} does not put {home} first"
    titles = Counter((record["href"].partition("#")[0], record["section"]) for record in records)
    for (page, title), count in titles.items():
        if not title or count > 1:
            yield f"{page}: search hits with no title of their own: '{title}'"


def problems(site: Path, public_names: list[str]) -> list[str]:
    """Broken links, things that no reader should see, and pages or names that no reader would find."""
    site = site.resolve()
    paths = [path for path in sorted(site.rglob("*.html")) if "site_libs" not in path.parts]
    pages = {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in paths}
    ids = {path: {element["id"] for element in page.select("[id]")} for path, page in pages.items()}
    listed = {(site / link["href"]).resolve() for link in pages[site / "index.html"].select(".sidebar-link[href]")}
    records = json.loads((site / "search.json").read_bytes())
    found, homes = [*_style_faults(site)], {}
    for path, page in pages.items():
        name = path.relative_to(site).as_posix()
        faults = [*_content_faults(page), *_entry_faults(page), *_phone_faults(page), *_download_faults(path, page)]
        faults += _link_faults(path, page, ids, public_names)
        faults += _repository_faults(name, page) if repository() else []
        faults += ["not in the sidebar"] if path not in listed else []
        faults += ["not in the search index"] if not any(record["href"].startswith(name) for record in records) else []
        faults += ["its search does not load search.js"] if not page.select("script[src$='/search.js']") else []
        found += [f"{name}: {fault}" for fault in dict.fromkeys(faults)]
        homes |= {entry.code.get_text(): f"{name}#{entry['id']}" for entry in page.select("section.api")}
        for module in page.select(".module code"):
            homes[module.get_text().removeprefix("jaxutils.")] = f"{name}#{page.main['id']}"
    found += [f"{name} has no entry" for name in public_names if name not in homes]
    return found + list(_search_faults(records, homes))


if __name__ == "__main__":
    import jaxutils
    from tools.entries import addresses

    if faults := problems(Path(sys.argv[1]), sorted({*jaxutils.__all__, *addresses()})):
        sys.exit("\n".join(faults))
    print(
        f"The site is in {sys.argv[1]}. To read it, with search: python3 -m http.server -b 127.0.0.1 -d {sys.argv[1]}"
    )
