"""The notebooks that readers download. Each arrives alone, so its links cannot lead to the files around it."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tools.notebooks import ROOT, notebooks
from tools.repository import file_address, repository

# Code, which holds no link, or else a link with no scheme: its text, path and anchor.
LOCAL_LINK = re.compile(r"```.*?```|`[^`\n]*`|\[((?:`[^`\n]*`|[^][`])*)\]\(([^):#\s]*)(?:#([^)\s]*))?\)", re.DOTALL)


def markdown_parts(notebook: dict[str, Any]) -> Iterator[list[str]]:
    """The lines of each Markdown cell and output."""
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            yield cell["source"]
        outputs = [output.get("data", {}) for output in cell.get("outputs", [])]
        yield from (data["text/markdown"] for data in outputs if "text/markdown" in data)


def anchors(notebook: dict[str, Any]) -> dict[str, str]:
    """For each heading's anchor on the site, the one in Jupyter, which keeps capitals and punctuation."""
    text = "\n".join("".join(lines) for lines in markdown_parts(notebook))
    headings = [heading.replace("`", "") for heading in re.findall(r"^#+ +(.*\S)", text, re.MULTILINE)]
    return {"-".join(re.sub(r"[^\w\s.-]", "", h).lower().split()): quote(h.replace(" ", "-")) for h in headings}


def standing_alone(path: Path, root: Path = ROOT) -> dict[str, Any]:
    """The notebook with its links to other files leading to the repository. With none, they name the file."""
    notebook = json.loads(path.read_bytes())
    own = anchors(notebook)

    def mend(link: re.Match[str]) -> str:
        text, name, anchor = link.groups()
        if text is None:
            return link[0]
        if name in ("", path.name):
            return f"[{text}](#{own[anchor]})" if anchor in own else text  # an entry has a heading only on the site
        target = Path(os.path.normpath(path.parent / name)).relative_to(root).as_posix()
        return f"[{text}]({file_address(target)})" if repository() else f"{text} (`{target}`)"

    for lines in markdown_parts(notebook):
        lines[:] = LOCAL_LINK.sub(mend, "".join(lines)).splitlines(keepends=True)
    return notebook


def copy_notebooks(site: Path, root: Path = ROOT) -> None:
    """Put each notebook, and each script beside one, where the pages' links lead."""
    for path in [*notebooks(root), *(root / "nbs").rglob("[a-z]*.py")]:
        copy = site / "notebooks" / path.relative_to(root / "nbs")
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".py":
            shutil.copyfile(path, copy)
        else:
            copy.write_text(json.dumps(standing_alone(path, root), indent=1, ensure_ascii=False), encoding="utf-8")
