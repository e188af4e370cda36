"""No setting that is a table drops a key that is written twice."""

import json
from pathlib import Path

import pytest

from jitney.config import ConfigError, GatewaySettings, load, load_worker

TWO_KEYS = [("ui", "A"), ("ui", "B")]


@pytest.mark.parametrize(
    "text", ["ui=A,ui=B", '["ui=A", "ui=B"]', '{"ui": ["A", "B"]}', '{"ui": "A", "ui": "B"}']
)
def test_a_variable_gives_a_tenant_several_keys(monkeypatch, text):
    monkeypatch.setenv("JITNEY_TENANT_KEYS", text)
    assert load(GatewaySettings).key_owners == TWO_KEYS


@pytest.mark.parametrize("value", ['{ ui = ["A", "B"] }', '["ui=A", "ui=B"]', '"ui=A,ui=B"'])
def test_the_file_gives_a_tenant_several_keys(value):
    Path("jitney.toml").write_text(f"tenant_keys = {value}")
    assert load(GatewaySettings).key_owners == TWO_KEYS


@pytest.mark.parametrize("text", ['{"ui": []}', '{"ui": [1]}', '{"ui": {"a": "hunter2"}}'])
def test_a_tenant_whose_keys_are_not_texts_is_refused(text):
    with pytest.raises(ConfigError, match="tenant_keys") as refused:
        load(GatewaySettings, tenant_keys=text)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("value", ["a=1,a=2", '{"a": 1, "a": 2}', ["a=1", "a=2"]])
@pytest.mark.parametrize(
    "setting", ["tenant_weights", "tenant_rate_limits", "resources", "device_resources", "options"]
)
def test_two_values_for_one_key_are_refused(setting, value):
    Path("jitney.toml").write_text(f"{setting} = {json.dumps(value)}")
    with pytest.raises(ConfigError, match=f"{setting}.*'a' is given twice"):
        load_worker(["m:f"], {})


def test_the_same_value_twice_is_that_value():
    config = load_worker(["m:f"], {"tenant_weights": "a=2,a=2"})
    assert config.queues["f"].tenant_weights == {"a": 2}


def test_a_repeated_flag_keeps_the_entries_of_each(rig):
    flags = "--tenant-weights=a=2,b=3", "--tenant-weights=c=4"
    rig.worker("q=support.handlers:echo", *flags, wait=False).await_serving()
    rig.await_heartbeat()
    weights = rig.admin().tenant_tables(rig.figures().limits)["tenant_weights"]
    assert weights == {b"a": 2, b"b": 3, b"c": 4}
