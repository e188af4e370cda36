"""The manual as a whole: its links, generated pages and site, and that its examples are run."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
import typer.main

from jitney.cli.main import _app
from support.manual import EXCUSED, PAGES, blocks_of, to_run, tokens_of
from support.rig import ROOT, TESTS


def anchors_of(name):
    """As GitHub makes them from headings."""
    tokens = tokens_of(name)
    titles = [tokens[at + 1].content for at, one in enumerate(tokens) if one.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(name):
    inline = [child for token in tokens_of(name) for child in token.children or ()]
    targets = [one.attrs.get("href") or one.attrs.get("src") for one in inline]
    return [target for target in targets if target and "://" not in target]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for name, page in PAGES.items():
        for link in links_of(name):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target.name)):
                broken.append((name, link))
    assert broken == []


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", PAGES["architecture.md"].read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    linked = {Path(link.partition("#")[0]).name for link in links_of("README.md")}
    assert PAGES.keys() - linked == {"README.md"}


def test_a_test_follows_every_page_that_has_an_example_to_run():
    tests = "".join(file.read_text() for file in TESTS.rglob("test_*.py"))
    assert {name for name in PAGES if to_run(name)} == set(re.findall(r'follow\("(.+?)"', tests))


def test_every_markdown_file_is_a_page():
    tracked = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).split()
    assert {ROOT / name for name in tracked} <= {*PAGES.values()}


def test_every_excuse_is_for_an_example():
    for name, excuses in EXCUSED.items():
        examples = list(chain(*blocks_of(name)))
        assert [one for one in excuses if not any(map(re.compile(one).search, examples))] == []


def test_even_an_excused_command_has_only_flags_that_exist():
    root = typer.main.get_command(_app(""))
    for name in EXCUSED:
        for example in set(chain(*blocks_of(name))) - set(chain(*to_run(name))):
            for line in re.findall(r"\bjitney (.*)", example):
                command, *arguments = shlex.split(line)
                root.commands[command].make_context(command, arguments)


@pytest.mark.parametrize("name", ["settings.md", "reference.md"])
def test_a_generated_page_says_what_the_code_does(name):
    up_to_date = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["up_to_date"]
    assert PAGES[name].read_text() == up_to_date(PAGES[name]), (
        "run `make docs`, and commit the page"
    )


def test_the_sites_navigation_has_every_page():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    assert sorted(re.findall(r"([\w-]+\.md)'", str(sections))) == sorted(PAGES)


@pytest.mark.parametrize(
    ("link", "is_sound"),
    [
        ("../README.md#start", True),
        ("../code/script.py", True),
        ("../README.md#stop", False),
        ("../CHANGELOG.md", False),
        ("../code/missing.py", False),
        ("../code", False),
    ],
)
def test_the_site_is_built_only_if_its_links_are_sound(link, is_sound):
    files = {
        "README.md": "# Start",
        "docs/page.md": f"# Page\n\n[link]({link})",
        "code/script.py": "",
        "zensical.toml": re.sub(r"(?ms)^nav = .*?^]", "", (ROOT / "zensical.toml").read_text()),
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    shutil.copytree(ROOT / "scripts", "scripts")
    done = subprocess.run([sys.executable, "scripts/build_site.py"], capture_output=True, text=True)
    assert (done.returncode == 0) == is_sound, done.stdout + done.stderr
    if is_sound:
        assert Path(
            "build/site/docs", link.partition("#")[0].replace("README.md", "index.html")
        ).is_file()
    else:
        assert "page.md" in done.stdout + done.stderr
