import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.manual import Reader, follow
from support.programs import needs
from support.rig import ROOT
from support.servers import free_port

INSTALL = "python -m pip install --no-index --no-build-isolation --no-compile"
NOT_SHIPPED = ("tests/", "benchmarks/", "examples/", "scripts/")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the working tree's files, whether they are committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    run(sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation", checkout)
    return next((checkout / "dist").glob("*.whl"))


def test_the_wheel_holds_every_source_file_under_jitney_and_nothing_else(checkout, wheel):
    files = run("git", "ls-files", "*.py", "*.lua", "py.typed", cwd=checkout).splitlines()
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert shipped == {f"jitney/{name}" for name in files if not name.startswith(NOT_SHIPPED)}


def sent_to_docker(folder):
    """The files that .dockerignore lets through. It shuts out all, and then lists exceptions."""
    lines = (folder / ".dockerignore").read_text().splitlines()
    first, *exceptions = [line for line in lines if not line.startswith("#")]
    assert (first, {line[0] for line in exceptions}) == ("*", {"!"})
    return {str(file.relative_to(folder)) for one in exceptions for file in folder.glob(one[1:])}


@pytest.fixture
def used_checkout(checkout, wheel, tmp_path):
    """A checkout in which someone has followed the docs."""
    folder = shutil.copytree(checkout, tmp_path / "used", ignore=shutil.ignore_patterns("dist"))
    (folder / "secrets").mkdir()
    for name in ("secrets/jitney_redis_url", "jitney.toml", ".env"):
        (folder / name).write_text("hunter2")
    return folder


def test_only_the_package_goes_into_the_image(used_checkout, wheel):
    for name in ("handlers.py", "reviews.csv", "config/prod.toml", "models/weights.safetensors"):
        (used_checkout / name).write_text("mine")
    names = zipfile.ZipFile(wheel).namelist()
    package = {name.removeprefix("jitney/") for name in names if ".dist-info/" not in name}
    for_the_build = {"README.md", "pyproject.toml", "requirements.txt"}
    assert sent_to_docker(used_checkout) == package | for_the_build


def test_git_ignores_the_secrets_and_settings_that_the_docs_make(used_checkout):
    assert run("git", "status", "--porcelain", cwd=used_checkout) == ""


def needed_by(requirement, found):
    """Add to `found` the installed distributions that a requirement needs, with their extras."""
    name = canonicalize_name(requirement.name)
    for extra in ("", *requirement.extras):
        if (name, extra) not in found:
            found.add((name, extra))
            for one in map(Requirement, metadata.requires(name) or ()):
                if not one.marker or one.marker.evaluate({"extra": extra}):
                    needed_by(one, found)


@pytest.fixture
def new_user(rig):
    """Makes an environment without jitney, and returns the variables of a shell that uses it.

    In place of a package index, it borrows from this one the libraries that pyproject.toml asks for
    with these extras, and no others. So an import that is not declared there fails.
    """

    def make(*extras):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        optional = [one for extra in extras for one in project["optional-dependencies"][extra]]
        found = set()
        for one in map(Requirement, ["pip", "setuptools", *project["dependencies"], *optional]):
            if not one.marker or one.marker.evaluate():
                needed_by(one, found)
        venv = rig.folder / "venv"
        run(sys.executable, "-m", "venv", "--without-pip", venv)
        (site,) = venv.glob("lib/*/site-packages")
        for library in map(metadata.distribution, {name for name, _ in found}):
            # Not `files`, which takes seconds for torch.
            tops = {
                line.split(",")[0].split("/")[0]
                for line in library.read_text("RECORD").splitlines()
            }
            for top in tops - {"..", "__pycache__", *os.listdir(site)}:
                (site / top).symlink_to(library.locate_file(top))
        return {
            "PATH": f"{venv}/bin:{rig.environment['PATH']}",
            "PYTHONPATH": "",
            "JITNEY_REDIS_URL": f"redis://127.0.0.1:{free_port()}/0",  # For --embedded-redis.
        }

    return make


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_serves_a_handler_beside_a_users_own_modules(
    rig, new_user, checkout, wheel, source
):
    Path("config.py").write_text("MARK = '!'")
    Path("worker.py").write_text(
        "import config, jitney\n"
        "def shout(texts): return [[t.upper() + config.MARK, jitney.__file__] for t in texts]"
    )
    with ExitStack() as cleanup:
        shell = Reader("README.md", rig, {}, cleanup)
        shell.environment |= new_user()
        shell.run(f"{INSTALL} {wheel if source == 'wheel' else f'git+{checkout.as_uri()}'}")
        shell.serve("jitney worker worker:shout --embedded-redis")
        (installed,) = rig.folder.glob("venv/lib/*/site-packages/jitney/__init__.py")
        output = ["HI!", str(installed)]
        assert json.loads(shell.run("""jitney submit shout '"hi"' --timeout 60""")) == output
        assert json.loads(shell.run("echo hi | jitney map shout"))["output"] == output


@pytest.mark.model
def test_the_readme(rig, new_user, checkout):
    tools = Path(sys.executable).parent  # They stand for the .venv that make would build.
    swaps = {
        "pip install .": f"{INSTALL} {checkout}",
        "make demo": f"make -C {ROOT} -o .venv/installed BIN={tools} demo ARGS='--texts 64'",
        ".venv/bin/pytest": f"{tools}/pytest -p no:cacheprovider --basetemp {rig.folder}/inner",
    }
    with follow("README.md", rig, swaps) as page:
        page.environment |= new_user() | {"COLUMNS": "100"}
        page.save("handlers.py", "# handlers.py")
        page.sh("jitney worker")
        assert page.sh("jitney submit") == ['"HELLO"\n']
        (demo,) = page.sh("make demo")
        assert " 1 passed" in page.run(f"(cd {ROOT} && {page.text('pytest')})")
    rows = re.findall(r"│ (\w+) +│ +([\d,]+) │ +[\d,]+ ms │ +[\d,]+ ms │ +([\d.]+) │", demo)
    assert [(name, batch) for name, _, batch in rows] == [("unbatched", "1.0"), ("batched", "32.0")]
    assert "100%" in demo


@pytest.mark.model
@needs("curl")
def test_the_tutorial(rig, new_user, checkout):
    swaps = {'pip install ".': f'{INSTALL} "{checkout}'}
    with follow("tutorial.md", rig, swaps) as page:
        page.environment |= new_user("gateway", "models") | {"COLUMNS": "100"}
        page.sh('install ".[gateway,models]"')
        page.save("handlers.py", "def shout")
        page.shows(*page.sh("jitney try"))

        page.sh("worker handlers:shout")
        page.shows(page.python("import Queue"))
        page.interrupt()

        page.save("sentiment.py", "class Sentiment")
        page.sh("worker sentiment:Sentiment")
        page.shows(*page.sh("jitney submit"))

        page.python('reviews.csv", ')
        run_rows, show_rows = page.next_block()
        page.shows(page.run(f"{run_rows} || status=$?; [ $status = 3 ]; {show_rows}"))

        page.sh("jitney gateway")
        page.shows(*page.sh("curl"))
        page.shows(*page.sh("jitney status"))
        page.shows(*page.sh("dead summary"))

        handler, line = Path("sentiment.py"), page.text("truncation=True")
        handler.write_text(re.sub(r"answers = .*\n", line, handler.read_text()))
        page.shows(page.sh("jitney reload")[-1])
