"""Settings with which the gateway refuses to start."""

import pytest

from jitney.config import ConfigError, GatewaySettings, load


def test_it_does_not_start_beyond_loopback_without_a_key(shared):
    refused = shared.cli("gateway", "--host", "0.0.0.0", "--port", "0")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "needs api_key" in refused.stderr


@pytest.mark.parametrize(
    "flags",
    [
        {"api_key": ""},
        {"tenant_keys": "a="},
        {"tenant_keys": "a/b=secret"},
        {"tenant_keys": "a=secret,b=secret"},
        {"api_key": "secret", "tenant_keys": "a=secret"},
    ],
)
def test_keys_that_could_confuse_callers_stop_the_start(flags):
    with pytest.raises(ConfigError, match="tenant_keys") as refused:
        load(GatewaySettings, **flags)
    assert "secret" not in str(refused.value)
