"""Where the code is. Only `REPOSITORY_URL` says so: the sources hold no address, so a fork's site leads to the fork."""

import os
import re


def repository() -> str:
    """The repository's web address, or nothing."""
    address = os.environ.get("REPOSITORY_URL", "").strip().rstrip("/").removesuffix(".git")
    if address and not re.fullmatch(r"https?://[\w.:-]+(/[\w.~%+-]+)+", address):
        # Not shown, since a remote's address may hold a token.
        raise SystemExit("REPOSITORY_URL must be a web address such as https://HOST/OWNER/NAME, with no user or query")
    return address


def file_address(path: str = "") -> str:
    """Where the repository shows the file with this path from its root."""
    return f"{repository()}/blob/main/{path}"


def with_address(text: str) -> str:
    """The front page's Markdown, with the commands that fetch the code."""
    if not (address := repository()):
        return text
    clone = f"git clone {address}\ncd {address.rpartition('/')[2]}\n"
    text = re.sub(r'(?<=```sh\n)(?=pip install "?\.)', lambda _: clone, text)
    return text.replace("git+URL", f"git+{address}")
