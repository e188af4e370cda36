"""Builds the manual as a site in build/site, and fails on a broken link.

The pages, and the files that they link to, are first copied to build/pages and laid out as in the
repository. So the same relative links work in both places. Zensical checks the links to pages and
their headings, but not those to other files, which are checked here.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
COPIES = ROOT / "build/pages"


def linked_files(page):
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    for inline in (child for token in tokens for child in token.children or ()):
        link = urlsplit(inline.attrs.get("href") or inline.attrs.get("src") or "")
        if link.path and not link.scheme:
            file = (page.parent / unquote(link.path)).resolve()
            if not file.is_file():
                sys.exit(f"{page.relative_to(ROOT)} links to {link.path}, which is not a file")
            yield file


def without_escaped_bars(text):
    """GitHub needs a backslash before a bar in a table's code span, and Zensical would show it."""

    def mended(row):
        return re.sub(r"`[^`]*`", lambda span: span[0].replace(r"\|", "|"), row[0])

    return re.sub(r"(?m)^\|.*", mended, text)


def main():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    shutil.rmtree(COPIES, ignore_errors=True)
    for file in {
        *pages,
        *ROOT.glob("docs/*.css"),
        *(file for page in pages for file in linked_files(page)),
    }:
        copy = COPIES / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
        if file in pages:
            copy.write_text(without_escaped_bars(file.read_text()))
    build = [sys.executable, "-P", "-m", "zensical", "build", "--clean", "--strict"]
    sys.exit(subprocess.call(build, cwd=ROOT))


if __name__ == "__main__":
    main()
