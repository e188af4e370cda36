import json
import re
from pathlib import Path

import pytest

from jitney import Queue
from jitney.config import ConfigError, GatewaySettings, load, load_client, load_worker


@pytest.fixture
def secrets(monkeypatch):
    Path("secrets").mkdir()
    monkeypatch.setenv("JITNEY_SECRETS_DIR", "secrets")
    return Path("secrets")


def test_a_secret_beats_the_toml_file_and_nothing_else(secrets, monkeypatch):
    def model(**flags):
        return load_worker(["embed"], flags).queues["embed"].model

    Path("jitney.toml").write_text('model = "top"\n[queues.embed]\nmodel = "table"')
    assert model() == "table"
    (secrets / "jitney_model").write_text("secret")
    assert model() == "secret"
    Path(".env").write_text("JITNEY_MODEL=dotenv")
    assert model() == "dotenv"
    monkeypatch.setenv("JITNEY_MODEL", "variable")
    assert (model(), model(model="flag")) == ("variable", "flag")


def test_each_source_can_name_the_folder(monkeypatch):
    def url(**flags):
        return load_worker(["embed"], flags).settings.redis_url

    for name in ("toml", "dotenv", "variable", "flag"):
        Path(name).mkdir()
        Path(name, "JITNEY_REDIS_URL").write_text(name)
    Path("jitney.toml").write_text('secrets_dir = "toml"')
    assert url() == load_client().redis_url == "toml"
    Path(".env").write_text("JITNEY_SECRETS_DIR=dotenv")
    assert url() == "dotenv"
    monkeypatch.setenv("JITNEY_SECRETS_DIR", "variable")
    assert (url(), url(secrets_dir="flag")) == ("variable", "flag")
    assert load(GatewaySettings, secrets_dir="flag").redis_url == "flag"


@pytest.mark.parametrize("saved", [b"k3y", b"k3y\n", b"k3y\r\n", b"\xef\xbb\xbf k3y \r\n\r\n"])
def test_a_file_is_read_as_editors_and_shells_save_it(secrets, saved):
    (secrets / "jitney_api_key").write_bytes(saved)
    assert load(GatewaySettings).api_key == "k3y"


@pytest.mark.parametrize("saved", ["a=1,b=2\n", '{\n  "a": "1",\n  "b": "2"\n}\n'])
def test_a_table_is_written_as_in_a_variable(secrets, saved):
    (secrets / "jitney_tenant_keys").write_text(saved)
    assert load(GatewaySettings).tenant_keys == {"a": ("1",), "b": ("2",)}


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("api_key", b"\n", "it is empty"),
        ("api_key", "hunter2".encode("utf-16"), "save it as UTF-8"),
        ("api_key", "hunter2".encode("utf-16-le"), "printable UTF-8 text"),
        ("tenant_keys", b"a=hunter2\nb=hunter3\n", "one line"),
        ("max_body_bytes", b"hunter2", "max_body_bytes: Input should be a valid integer"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(secrets, name, saved, cause):
    (secrets / f"jitney_{name}").write_bytes(saved)
    with pytest.raises(ConfigError, match=f"^secrets/jitney_{name}: .*{cause}") as refused:
        load(GatewaySettings)
    assert "hunter" not in str(refused.value)


@pytest.mark.parametrize("target", ["../outside", "missing", "."])
def test_a_link_that_leads_to_no_file_of_the_folder_is_an_error(secrets, target):
    Path("outside").write_text("redis://elsewhere")
    (secrets / "jitney_redis_url").symlink_to(target)
    with pytest.raises(ConfigError, match="jitney_redis_url: it must be a file"):
        load_client()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ('"nowhere"', "No such file"),
        ('"jitney.toml"', "Not a directory"),
        ("3", "path of a folder"),
    ],
)
def test_a_folder_that_cannot_be_read_is_an_error(value, cause):
    Path("jitney.toml").write_text(f"secrets_dir = {value}")
    named = re.escape(f"jitney.toml: secrets_dir = {json.loads(value)!r}: ")
    with pytest.raises(ConfigError, match=f"^{named}.*{cause}"):
        load_client()


def test_other_files_are_left_alone_and_a_misspelt_one_is_reported(secrets):
    for name in ("jitney_api_key", "jitney_redisurl", "database_password"):
        (secrets / name).write_bytes(b"\xff")
    assert load_worker(["embed"], {}).unknown_variables == ["secrets/jitney_redisurl"]


def test_a_worker_a_client_and_a_command_reach_a_redis_with_a_password(rig, secrets):
    rig.redis.execute_command("ACL", "SETUSER", "app", "on", ">hunter2", "~*", "&*", "+@all")
    (secrets / "jitney_redis_url").write_text(rig.url.replace("//", "//app:hunter2@") + "\n")
    worker = rig.worker(environment=rig.environment | {"JITNEY_REDIS_URL": ""})
    with Queue("q") as queue:
        assert queue.submit("a").result(60) == "A"
    assert rig.cli("submit", "q", '"b"', JITNEY_REDIS_URL="").stdout == '"B"\n'
    assert "app" in {client["user"] for client in rig.redis.client_list()}
    assert "hunter2" not in worker.output
