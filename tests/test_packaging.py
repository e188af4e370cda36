import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support.manual import follow
from support.rig import ROOT
from support.servers import free_port

NOT_SHIPPED = ("tests/", "benchmarks/", "examples/")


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_runs_the_readme_beside_a_users_own_modules(rig, checkout, wheel, source):
    # A new environment that borrows this one's libraries, but not its link to the checkout.
    venv = rig.folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, what = venv / "bin/python", wheel if source == "wheel" else f"git+{checkout.as_uri()}"
    only_this = "--ignore-installed --no-deps --no-index --no-build-isolation --no-compile"
    run(python, "-m", "pip", "install", *only_this.split(), what)

    (rig.folder / "config.py").write_text("MARK = '!'")
    (rig.folder / "worker.py").write_text(
        "import config, jitney\n"
        "def shout(texts): return [[t.upper() + config.MARK, jitney.__file__] for t in texts]"
    )
    port = free_port()  # For the Redis that the README's worker starts.
    swaps = {"redis-cli": f"redis-cli -p {port}", "timeout=5": "timeout=60"}
    with follow("README.md", rig, swaps) as page:
        page.environment |= {
            "PATH": f"{venv}/bin:{rig.environment['PATH']}",
            "PYTHONPATH": "",
            "JITNEY_REDIS_URL": f"redis://127.0.0.1:{port}/0",
        }
        page.save("handlers.py", "# handlers.py")
        page.sh("jitney worker")
        submitted, status = page.sh("jitney submit")
        assert submitted == '"HELLO"\n'
        assert re.search(r"^shout .* serving$", status, re.MULTILINE)
        printed = page.python("import Queue", then="import jitney; print(jitney.__file__)")
        assert printed == f"HELLO\n['MANY', 'TEXTS']\n{site}/jitney/__init__.py\n"
        assert '\noutput\n"HELLO"\n' in page.sh("XADD")[1]

        page.serve("jitney worker own=worker:shout")
        output = page.run("""jitney submit own '"hi"' --timeout 60""")
        assert output == f'["HI!","{site}/jitney/__init__.py"]\n'
