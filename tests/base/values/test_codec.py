import dataclasses
import datetime
import decimal
import http
import json
import math
import pickle
import uuid

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitney
from jitney.base.values import codec

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()
values = st.recursive(
    scalars | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def nested(depth):
    value = "x" * 200
    for level in range(depth):
        value = [value] if level % 2 else {"k": value}
    return value


def extension(code, body):
    return msgspec.msgpack.encode(msgspec.msgpack.Ext(code, msgspec.msgpack.encode(body)))


@given(values)
def test_values_survive_msgpack(value):
    assert codec.decode_input(codec.encode(value), "msgpack") == value


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array(3.5, dtype="f2"),
        np.zeros((0, 4)),
        np.array([True, False]),
        np.array([1 + 2j]),
    ],
)
def test_arrays_survive_and_are_writable(array):
    back = codec.decode(codec.encode({"a": array}))["a"]
    assert (back.shape, back.tolist()) == (array.shape, array.tolist())
    assert back.dtype == array.dtype.newbyteorder("<")
    assert back.flags.writeable


def test_an_array_is_extension_1_with_its_raw_bytes():
    array = np.array([[1, 2]], dtype="f4")
    assert codec.encode(array) == extension(1, ["<f4", [1, 2], array.tobytes()])


def test_a_tensor_arrives_as_an_array_and_bfloat16_as_float32():
    import torch

    back = codec.decode(codec.encode(torch.ones(2, dtype=torch.bfloat16, requires_grad=True)))
    assert (back.dtype, back.tolist()) == (np.float32, [1, 1])


def test_json_has_lists_base64_and_null():
    value = [np.array([[1.5, math.nan]]), b"\x00\xff", math.inf, np.float32(2), np.str_("s")]
    assert json.loads(codec.encode(value, "json")) == [[[1.5, None]], "AP8=", None, 2, "s"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xc1", "opcode"),
        (b"\x92\x01", "truncated"),
        (b"\x91" * 100_000 + b"\x01", "deeper than 100"),
        (extension(2, []), "extension type 2"),
        (extension(4, []), "extension type 4"),
        (extension(1, ["|O", [1], b"12345678"]), "numbers or booleans"),
        (extension(1, [">f4", [1], b"1234"]), "little-endian"),
        (extension(1, ["<f4", [3], b"1234"]), "reshape"),
        (extension(1, ["<f4", [-1], b"1234"]), "shape"),
    ],
    ids=range(9),
)
def test_bad_msgpack_names_its_cause(data, cause):
    with pytest.raises(codec.CodecError, match=cause):
        codec.decode_input(data, "msgpack")
    assert codec.decode_all([b"\x01", data], "msgpack") is None


@pytest.mark.parametrize("name", ["json", "msgpack"])
def test_the_depth_limit_is_100(name):
    assert codec.decode_input(codec.encode(nested(100), name), name) == nested(100)
    with pytest.raises(codec.CodecError, match="deeper than 100"):
        codec.decode_input(codec.encode(nested(101), name), name)


@pytest.mark.parametrize("value", [object(), 2**70, "\ud800", np.array([object()])])
def test_what_cannot_travel_is_refused(value):
    with pytest.raises(codec.CodecError):
        codec.encode(value)


def test_errors_survive_pickling():
    failed = pickle.loads(pickle.dumps(jitney.TaskFailed("no", "crashed", "KeyError", "trace")))
    assert (str(failed), failed.code, failed.traceback) == ("KeyError: no", "crashed", "trace")
    assert pickle.loads(pickle.dumps(jitney.QueueFull("full", "redis_full"))).code == "redis_full"


def test_with_times_changes_nothing_but_times():
    import pandas

    pair = dataclasses.make_dataclass("Pair", ["left", "right"])
    others = [
        *(pair(np.arange(3), b"\xff"), {1, 2}, {(1, 2): np.float32(1)}, pandas.NaT, 2**63),
        *(uuid.UUID(int=1), decimal.Decimal("1.10"), datetime.timedelta(1), http.HTTPStatus.OK),
        *(datetime.datetime(2024, 5, 1, tzinfo=datetime.UTC), np.array(["a"]), np.str_("a")),
    ]
    assert codec.encode(others, codec.WITH_TIMES) == codec.encode(others)
    at = datetime.datetime.fromisoformat("2024-05-01T09:30+09:00")
    times = pair(pandas.Timestamp(at), (np.datetime64("2024-05-01"), at.timetz()))
    decoded = codec.decode(codec.encode(times, codec.WITH_TIMES))
    assert repr(decoded) == repr({"left": at, "right": [at.date(), at.timetz()]})
    for body in (b"", b"date tomorrow", b"timedelta 1", b"\xff"):
        with pytest.raises(codec.CodecError):
            codec.decode(msgspec.msgpack.encode(msgspec.msgpack.Ext(2, body)))
