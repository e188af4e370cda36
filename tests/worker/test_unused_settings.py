"""A setting that does nothing for a queue's handler is named when the handler loads."""

import warnings

import pytest

from jitney import testing


def echo(inputs):
    return inputs


@pytest.mark.parametrize(
    ("setting", "value", "use"),
    [
        ("dtype", "float16", "built-in models"),
        ("max_num_tokens", 64, "generate"),
        ("capacity_policy", "static_batch", "generate"),
        ("enable_block_reuse", False, "generate"),
        ("enable_prefix_aware_scheduling", False, "generate"),
        ("tokens_per_block", 8, "generate"),
        ("max_cache_tokens", 64, "generate"),
        ("hook_threads", 2, "preprocess"),
    ],
)
def test_a_setting_with_no_effect_is_named(setting, value, use):
    with pytest.warns(UserWarning, match=f"^{setting} has no effect on .*echo, .* only for {use}"):
        assert testing.run(echo, [1], **{setting: value}) == [1]


def test_a_setting_that_is_used_is_not():
    with warnings.catch_warnings(action="error"):
        assert testing.run(echo, [1], hook_threads=2, postprocess=str) == ["1"]
