import os
import re
import threading
from pathlib import Path

import pytest

from jitney.config import ConfigError, QueueSettings, Settings, load_client, load_worker
from support.rig import ROOT


def queue(**flags):
    return load_worker(["embed"], flags).queues["embed"]


def test_each_source_beats_the_next(monkeypatch):
    assert queue().max_batch_size == 32
    Path("jitney.toml").write_text("max_batch_size = 1")
    assert queue().max_batch_size == 1
    Path("jitney.toml").write_text("max_batch_size = 1\n[queues.embed]\nmax_batch_size = 2")
    assert queue().max_batch_size == 2
    Path(".env").write_text("OTHER=x\nJITNEY_MAX_BATCH_SIZE=3")
    assert queue().max_batch_size == 3
    monkeypatch.setenv("JITNEY_MAX_BATCH_SIZE", "4")
    assert queue().max_batch_size == 4
    assert queue(max_batch_size="5").max_batch_size == 5


def test_dtype_is_a_setting_and_an_option_of_the_built_in_handlers(monkeypatch):
    assert queue().built_in_options == {}
    assert queue(options=["dtype=float16"]).built_in_options == {"dtype": "float16"}
    Path("jitney.toml").write_text('[queues.embed]\ndtype = "float32"')
    assert queue().built_in_options == {"dtype": "float32"}
    monkeypatch.setenv("JITNEY_DTYPE", "BFloat16")
    assert queue().built_in_options == {"dtype": "bfloat16"}
    assert queue(dtype="float16", options=["dtype=float16"]).dtype == "float16"
    assert load_worker(["m:Own"], {"options": ["dtype=int8"]}).queues["own"].options == {
        "dtype": "int8"
    }


def test_queues_are_named_for_their_handlers_or_come_from_the_file():
    named = load_worker(["pkg.mod:Sentiment", "loud=mod:shout"], {}).queues
    assert {name: one.handler for name, one in named.items()} == {
        "sentiment": "pkg.mod:Sentiment",
        "loud": "mod:shout",
    }
    Path("jitney.toml").write_text('[queues.a]\nhandler = "m:f"\n[queues.embed]\n')
    assert [one.handler for one in load_worker([], {}).queues.values()] == ["m:f", "embed"]
    assert list(load_worker(["a"], {}).queues) == ["a"]


def test_lists_and_tables_can_be_written_as_text(monkeypatch):
    Path("jitney.toml").write_text("options = {kept = 1, top_k = 0}")
    monkeypatch.setenv("JITNEY_PREFERRED_BATCH_SIZES", "[4, 8]")
    monkeypatch.setenv("JITNEY_TENANT_WEIGHTS", "gold=2, free=0.5")
    one = queue(instances="cuda, cpu,cpu", options=["top_k=5", "prompt=a=b, c", 'code="007"'])
    assert one.instances == ("cuda:0", "cpu", "cpu")
    assert one.preferred_batch_sizes == (4, 8)
    assert one.tenant_weights == {"gold": 2, "free": 0.5}
    assert one.options == {"kept": 1, "top_k": 5, "prompt": "a=b, c", "code": "007"}


@pytest.mark.parametrize(
    ("toml", "flags", "message"),
    [
        ("", {"max_batch_size": "0"}, "command line: max_batch_size = '0'"),
        ("", {"batch_wait_timeout_ms": "nan"}, "batch_wait_timeout_ms"),
        ("", {"instances": "gpu0"}, "'gpu0' is not a device"),
        ("", {"name": "my worker"}, "name = 'my worker'"),
        ("", {"options": ["oops"]}, "options: each entry must be KEY=VALUE"),
        ("", {"preferred_batch_sizes": "64"}, "64, above max_batch_size 32"),
        ("", {"dtype": "half"}, "dtype = 'half': Input should be 'auto', 'float32', 'bfloat16', "),
        ("dtype = 'auto'", {"options": ["dtype=float16"]}, "the option dtype differs; keep one"),
        ("", {"metrics_port": "70000"}, "metrics_port = '70000'"),
        ("celery = 'maybe'", {}, "celery = 'maybe'"),
        ("max_batch_size = true", {}, "jitney.toml: max_batch_size = True"),
        (
            "max_bach_size = 3",
            {},
            "'max_bach_size' is not a setting here; did you mean max_batch_size",
        ),
        ("[queues.other]\nlease_s = 3", {}, "[queues.other]: 'lease_s'"),
        ("queues = 3", {}, "[queues.NAME]"),
        ("oops", {}, "jitney.toml: "),
    ],
)
def test_a_bad_setting_names_itself(toml, flags, message):
    Path("jitney.toml").write_text(toml)
    with pytest.raises(ConfigError, match=re.escape(message)):
        queue(**flags)


@pytest.mark.parametrize(
    ("handlers", "message"),
    [([], "name a handler"), (["a b=m:f"], "no braces, spaces"), (["m:f", "n:F"], "two handlers")],
)
def test_bad_handler_lists(handlers, message):
    with pytest.raises(ConfigError, match=message):
        load_worker(handlers, {})


def test_an_unknown_variable_only_warns(monkeypatch):
    monkeypatch.setenv("JITNEY_SERVICE_HOST", "somewhere")
    assert load_worker(["embed"], {}).unknown_variables == ["JITNEY_SERVICE_HOST"]


@pytest.mark.parametrize(
    ("file", "text"), [(".env", "JITNEY_MIN_REPLICAS=2"), ("jitney.toml", "min_replicas=2")]
)
def test_files_as_windows_saves_them(file, text):
    Path(file).write_bytes(f"{text}\r\n".encode("utf-8-sig"))
    assert load_client().min_replicas == 2
    Path(file).write_bytes(text.encode("utf-16"))
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_client()


def test_dotenv_expands_its_own_variables_before_the_environments(monkeypatch):
    monkeypatch.setenv("OWNER", "shell")
    monkeypatch.setenv("FOLDER", "/models")
    Path(".env").write_text('OWNER=file\nJITNEY_MODEL="${FOLDER}/${OWNER}/${UNSET_SIZE:-small}"')
    assert queue().model == "/models/file/small"


def test_dotenv_may_be_a_pipe_and_a_folder_of_that_name_is_ignored():
    path = Path(".env")
    path.mkdir()
    assert load_client().min_replicas == 0
    path.rmdir()
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=["JITNEY_MIN_REPLICAS=2"], daemon=True).start()
    assert load_client().min_replicas == 2


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("A=1\r\n\r\n\r\nJITNEY_MODEL: m\r\n", 4),
        ("JITNEY_MODEL:m", 1),
        ('OTHER="open\nJITNEY_MODEL="m"\n', 2),
        ("JITNEY_MODEL=old\nJITNEY_MODEL='new\n", 2),
    ],
)
def test_a_broken_dotenv_line_of_ours_is_named_by_its_number(text, line):
    Path(".env").write_bytes(text.encode())
    with pytest.raises(ConfigError, match=f"line {line} cannot be read; write JITNEY_MODEL=VALUE"):
        load_client()


def test_a_password_stays_out_of_repr():
    assert "hunter2" not in repr(
        load_worker(["embed"], {"redis_url": "redis://:hunter2@localhost"})
    )


OTHER_VALUES = {
    "celery_tasks": "shop.embed",
    "handler": "m:f",
    "instances": "cpu",
    "model": "m",
    "options": {"a": [1]},
    "preferred_batch_sizes": [2],
    "preprocess": "m:f",
    "postprocess": "method",
    "max_tenant_share": 0.5,
    "max_cache_bytes": 2048,
    "tenant_weights": {"a": 2},
    "tenant_rate_limits": {"a": 2},
    "tenant_token_budgets": {"a": 10**12},
    "tenant_device_budgets_s": {"a": 0},
    "budget_period": "day",
    "resources": {"gb": 2},
    "mixed_versions": "refuse",
    "dtype": "float16",
    "capacity_policy": "static_batch",
    "enable_block_reuse": False,
    "enable_prefix_aware_scheduling": False,
}


@pytest.mark.parametrize("name", QueueSettings.model_fields)
def test_a_difference_in_any_field_is_unequal_and_reaches_an_instance(name):
    changed = QueueSettings(**{name: OTHER_VALUES.get(name, 7)})
    assert changed != QueueSettings()
    assert QueueSettings.model_validate_json(changed.to_json()) == changed


@pytest.mark.parametrize("name", ["enable_prefix_aware_scheduling", "enable_block_reuse"])
def test_the_prefix_switches_are_set_by_flag_variable_and_file(name, monkeypatch):
    def queue(**flags):
        return load_worker(["generate"], flags).queues["generate"]

    assert getattr(queue(), name) is True
    Path("jitney.toml").write_text(f"[queues.generate]\n{name} = false")
    assert getattr(queue(), name) is False
    monkeypatch.setenv(f"JITNEY_{name.upper()}", "on")
    assert getattr(queue(), name) is True
    assert getattr(queue(**{name: False}), name) is False


def test_the_docs_list_every_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert [
        n for n in Settings.model_fields | QueueSettings.model_fields if f"`{n}`" not in page
    ] == []
