"""Ask for each address that a built site links outside itself: python -m tools.check_links FOLDER.

The Site workflow runs it. It needs the network, and nothing but the standard library.
"""

import http.client
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import quote, urldefrag

from tools.repository import repository

REFUSALS = (401, 403, 429)  # What hosts say to a program, whether or not the page is there.


class _Links(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.found: set[str] = set()
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        links = [value for name, value in attrs if name in ("href", "src") and value]
        self.found |= {urldefrag(link).url for link in links if link.startswith(("http://", "https://"))}


def external_links(site: Path) -> dict[str, list[str]]:
    """Each address, with the pages that link it. `check_site` has checked the repository's against the checkout."""
    pages: dict[str, list[str]] = {}
    for path in sorted(site.rglob("*.html")):
        for link in _Links(path.read_text(encoding="utf-8")).found:
            if not (repository() and f"{link}/".startswith(f"{repository()}/")):
                pages.setdefault(link, []).append(path.relative_to(site).as_posix())
    return pages


def ask(link: str, pause: float = 5, timeout: float = 30) -> int | str:
    """The status of a link after redirects, or why there is none. A failure that may pass gets three tries."""
    request = urllib.request.Request(quote(link, safe="%/:=&?~+!$,;'@()*[]"), headers={"User-Agent": "jaxutils-site"})
    for wait in (0, pause, 3 * pause):
        time.sleep(wait)
        try:
            with urllib.request.urlopen(request, timeout=timeout) as response:
                return response.status
        except urllib.error.HTTPError as error:
            answer = error.code
            if answer < 500 and answer != 429:
                break
        except (OSError, http.client.HTTPException) as error:
            answer = str(getattr(error, "reason", error))
    return answer


def check(site: Path, pause: float = 5) -> None:
    """Name each link that gave no page, and fail unless all of those were only refusals."""
    if not (site / "index.html").is_file():
        sys.exit(f"There is no site in {site}: run `make docs`")
    pages, broken = external_links(site), 0
    with ThreadPoolExecutor(4) as pool:
        for link, answer in zip(pages, pool.map(lambda link: ask(link, pause), pages), strict=True):
            if answer not in range(200, 300):
                broken += answer not in REFUSALS
                print(f"{'not checked' if answer in REFUSALS else 'broken'}: {link} ({answer}) in", *pages[link])
    if broken:
        sys.exit(f"{broken} of {len(pages)} external links are broken.")
    print(f"None of {len(pages)} external links is known to be broken.")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
