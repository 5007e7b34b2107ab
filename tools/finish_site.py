"""What Quarto leaves to do: python -m tools.finish_site FOLDER.

It fits the pages to a phone, links them to the repository, writes the search index and copies the notebooks.
"""

import copy
import json
import re
import sys
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from tools.downloads import copy_notebooks
from tools.repository import repository
from tools.search import page_records

PHONE = 50  # characters of a table that fit a screen of 390 px


def wrap_names(page: BeautifulSoup) -> None:
    """Let a name in the margin break after an underscore, where it would otherwise break in mid-word."""
    for code in page.select("#TOC code"):
        first, *parts = re.split(r"(?<=_)", code.get_text())
        code.string = first
        code.extend([item for part in parts for item in (page.new_tag("wbr"), part)])


def fold_contents(page: BeautifulSoup) -> None:
    """Repeat the table of contents under the title, for screens that have no margin."""
    if contents := page.select_one("#TOC > ul"):
        folded, contents = page.new_tag("details", attrs={"class": "contents"}), copy.copy(contents)
        for tag in [contents, *contents.find_all()]:
            tag.attrs = {"href": tag["href"]} if tag.name == "a" else {}
        folded.extend([page.new_tag("summary", string="On this page"), contents])
        page.select_one("#title-block-header").insert_after(folded)


def _least_width(cell: Tag) -> float:
    """The characters that a cell needs to be read: its longest word, or a good part of a line of prose, and padding."""
    text = cell.get_text()
    if cell.name == "td" and "right" in cell.get("style", ""):  # a figure, which stays with its unit
        return len(text) + 2
    words = [len(word) for word in text.split()] + [1.15 * len(w) for c in cell("code") for w in c.get_text().split()]
    return max([*words, min(len(text) / 3, 30)]) + 2


def is_wide(table: Tag) -> bool:
    """Whether a phone would show the table with a column out of sight, or too narrow to read."""
    rows = [[_least_width(cell) for cell in row(["th", "td"])] for row in table("tr")]
    return sum(map(max, zip(*rows, strict=False))) > PHONE


def stack_tables(page: BeautifulSoup) -> None:
    """Mark the wide tables, whose rows `site.scss` shows as blocks on a phone, and give each cell its column's name."""
    for table in filter(is_wide, page.select("main table")):
        table["class"] = [*table.get("class", []), "stacked"]
        names = [" ".join(cell.get_text().split()) for cell in table.select("thead th")]
        for row in table.select("tbody tr") if len(names) > 2 else []:  # a term and its text need no label
            for cell, name in zip(row("td")[1:], names[1:], strict=False):
                cell["data-column"] = name


def link_repository(page: BeautifulSoup) -> None:
    """Put the way to the code in the bar at the top."""
    if repository():
        link = page.new_tag("a", href=repository(), attrs={"class": "repository"}, string="Code")
        page.select_one(".quarto-navbar-tools").append(link)


def finish(site: Path) -> None:
    """Rewrite each page, and `search.json`."""
    wholes = [record for record in json.loads((site / "search.json").read_bytes()) if "#" not in record["href"]]
    if not wholes:
        sys.exit(f"The site in {site} is finished already: run `make docs`")
    records = []
    for whole in sorted(wholes, key=lambda record: record["href"]):
        path = site / whole["href"]
        page = BeautifulSoup(path.read_bytes(), "html.parser")
        records += reversed(list(page_records(page, whole)))
        for step in (wrap_names, fold_contents, stack_tables, link_repository):
            step(page)
        path.write_text(str(page), encoding="utf-8")
    (site / "search.json").write_text(json.dumps(records), encoding="utf-8")


if __name__ == "__main__":
    finish(Path(sys.argv[1]))
    copy_notebooks(Path(sys.argv[1]))
