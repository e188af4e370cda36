"""A pydantic model reaches a handler, and leaves it, with every value as it was."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import math
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NotRequired
from zoneinfo import ZoneInfo

import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from jitney import TaskFailed, TaskRejected, testing
from jitney.base.values import codec
from jitney.worker.runtime.values.annotations import converter_for

PNG = b"\x89PNG\xff\xfe"
ROUTES = {
    "input": (codec.INPUT, "msgpack"),
    "output": ("msgpack", "msgpack"),
    "json": ("json", "json"),
    "celery": (codec.WITH_TIMES, "msgpack"),
}


def converted(kind, value):
    def handler(items: list[kind]): ...

    return converter_for(handler, pytest.fail)(value)


def round_trip(model, route="input"):
    written, read = ROUTES[route]
    return converted(type(model), codec.decode_input(codec.encode(model, written), read))


def model_of(field, **config):
    return pydantic.create_model("Query", top_k=(int, field), __config__=config)


ALIASED = {
    "alias": model_of(Field(1, alias="topK")),
    "validation_alias": model_of(Field(1, validation_alias="k")),
    "serialization_alias": model_of(Field(1, serialization_alias="k")),
    "both": model_of(Field(1, validation_alias="taken", serialization_alias="given")),
    "choices": model_of(Field(1, validation_alias=AliasChoices("k", AliasPath("top", 0)))),
    "path": model_of(Field(1, validation_alias=AliasPath("top", "k"))),
    "generator": model_of(1, alias_generator=to_camel),
    "populate_by_name": model_of(Field(1, alias="k"), populate_by_name=True),
    "forbid": model_of(Field(1, validation_alias="k"), extra="forbid"),
    "only by name": model_of(Field(1, alias="k"), validate_by_alias=False, validate_by_name=True),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ALIASED)
def test_a_field_with_an_alias_keeps_its_value(name, route):
    inner = ALIASED[name].model_construct(top_k=5)
    outer = pydantic.create_model("Outer", all_queries=(list[type(inner)], Field(alias="all")))
    assert round_trip(inner, route).top_k == 5
    assert round_trip(outer(all=[inner]), route).all_queries[0].top_k == 5


@pytest.mark.parametrize("key", ["topK", "top_k"])
def test_a_dict_may_use_the_alias_or_the_name(key):
    assert converted(ALIASED["alias"], {key: 5}).top_k == 5


def test_a_name_that_is_another_fields_alias_goes_to_that_field_alone():
    class Row(BaseModel):
        id: int = Field(0, alias="_id")
        number: int = Field(0, alias="id")

    assert converted(Row, {"id": 7}) == Row(id=7)
    assert converted(Row, {"id": 7}).id == 0


def test_an_output_has_its_aliases_unless_its_class_says_otherwise():
    by_name = model_of(Field(1, alias="topK"), serialize_by_alias=False)
    outputs = testing.run(lambda _: [ALIASED["alias"](topK=5), by_name(topK=5)], [0, 1])
    assert outputs == [{"topK": 5}, {"top_k": 5}]


@pydantic.dataclasses.dataclass
class Page:
    url: pydantic.HttpUrl
    top_k: int = Field(1, alias="topK")


def test_a_pydantic_dataclass_is_sent_as_a_model_is():
    def handler(pages: list[Page]):
        return [None, pages[1]]

    pages = [Page("https://example.com/a", topK=5)] * 2
    assert testing.run(handler, pages) == [None, {"url": "https://example.com/a", "topK": 5}]


class Colour(enum.Enum):
    RED = 1


class Point(BaseModel, frozen=True):
    x: int


@dataclasses.dataclass
class Place:
    folder: Path


class Foreign:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text == other.text

    __hash__ = None


BY_TEXT = pydantic.PlainValidator(lambda value: Foreign(getattr(value, "text", value)))
FOR_JSON = pydantic.PlainSerializer(lambda value: value.text, when_used="json")
VALUES = {
    "url": (pydantic.HttpUrl, "https://example.com/a?b=c"),
    "dsn": (pydantic.PostgresDsn, "postgres://user:word@one:1,two:2/db"),
    "path": (Path, Path("/data/é.txt")),
    "paths as keys": (dict[Path, int], {Path("a"): 1}),
    "uuid": (uuid.UUID, uuid.UUID(int=7)),
    "decimal": (Decimal, Decimal("0.10000000000000000000000001")),
    "fraction": (Fraction, Fraction(1, 3)),
    "complex": (complex, 1 + 2j),
    "enum": (Colour, Colour.RED),
    "address": (pydantic.IPvAnyAddress, ipaddress.ip_address("::1")),
    "network": (ipaddress.IPv4Network, ipaddress.ip_network("192.0.2.0/24")),
    "pattern": (re.Pattern, re.compile("a+")),
    "zone": (ZoneInfo, ZoneInfo("Asia/Tokyo")),
    "set": (set[int], {1, 2}),
    "set of models": (frozenset[Point], frozenset({Point(x=1)})),
    "tuple": (tuple[int, str], (1, "a")),
    "deque": (collections.deque[int], collections.deque([1])),
    "numbers as keys": (dict[int, str], {1: "a"}),
    "bytes": (bytes, PNG),
    "base64": (pydantic.Base64Bytes, b"iVBOR//+"),
    "json": (pydantic.Json[Any], '"123"'),
    "date": (dt.date, dt.date(2024, 5, 1)),
    "naive": (dt.datetime, dt.datetime(2024, 5, 1, 9, 30, 0, 1)),
    "aware": (dt.datetime, dt.datetime.fromisoformat("2024-05-01T00:30+09:00")),
    "time": (dt.time, dt.time(9, 30)),
    "duration": (dt.timedelta, dt.timedelta(-3, 1.5)),
    "dataclass": (Place, Place(Path("a"))),
    "pydantic dataclass": (list[Page], [Page("https://example.com/a", topK=5)]),
    "serializer for JSON": (Annotated[Foreign, BY_TEXT, FOR_JSON], Foreign("a")),
    "root": (pydantic.RootModel[list[Path]], pydantic.RootModel[list[Path]]([Path("a")])),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("strict", [False, True], ids=["lax", "strict"])
@pytest.mark.parametrize("name", VALUES)
def test_a_model_makes_the_round_trip(name, strict, route):
    kind, value = VALUES[name]
    outer = pydantic.create_model("Outer", value=kind, __config__={"strict": strict})
    model = outer.model_validate({"value": value}, strict=False)
    assert round_trip(model, route) == model


def test_a_time_in_an_input_keeps_its_offset():
    kind, value = VALUES["aware"]
    model = pydantic.create_model("Outer", at=kind)(at=value)
    assert round_trip(model).at.isoformat() == "2024-05-01T00:30:00+09:00"


def test_arrays_and_nan_go_along_with_a_path():
    class Scan(BaseModel, arbitrary_types_allowed=True):
        file: Path
        pixels: np.ndarray
        score: float

    back = round_trip(Scan(file="a", pixels=np.ones(2, "f2"), score=math.nan))
    assert (back.file, back.pixels.dtype, math.isnan(back.score)) == (Path("a"), "f2", True)


@pytest.mark.parametrize("extra", ["forbid", "allow"])
def test_a_computed_field_is_sent_but_not_read(extra):
    class Box(BaseModel, extra=extra):
        side: int

        @pydantic.computed_field(alias="Area")
        def area(self) -> int:
            return self.side**2

    assert codec.decode(codec.encode(Box(side=3))) == {"side": 3, "Area": 9}
    assert round_trip(Box(side=3)) == Box(side=3)


def test_what_a_model_keeps_back_is_not_sent():
    class Excluding(BaseModel):
        word: pydantic.SecretStr = Field(exclude=True)

    class Overriding(BaseModel):
        word: str

        def model_dump(self, **options):
            return super().model_dump(exclude={"word"}, **options)

    assert testing.run(lambda _: [Excluding(word="a"), Overriding(word="a")], [0, 1]) == [{}, {}]


def test_a_models_own_dump_may_choose_its_aliases_itself():
    class Aliasing(ALIASED["alias"]):
        def model_dump(self, **options):
            return super().model_dump(by_alias=True, **options)

    assert codec.decode(codec.encode(Aliasing(topK=5))) == {"topK": 5}


def test_a_class_with_no_serializer_is_named():
    class Consumer(BaseModel, arbitrary_types_allowed=True):
        value: Foreign

    with pytest.raises(TaskRejected, match="type Foreign cannot be sent; give its field a ser"):
        testing.run(list, [Consumer(value=Foreign("a"))])


def test_a_path_outside_a_model_is_not_taken_for_its_text():
    with pytest.raises(TaskRejected, match="Path cannot be sent"):
        testing.run(list, [Path("cat.jpg")])


@dataclasses.dataclass
class PlainQuery:
    top_k: int = 1


class Keyed(TypedDict):
    top_k: NotRequired[int]


@pytest.mark.parametrize("kind", [model_of(1), PlainQuery, Keyed])
def test_a_field_in_another_spelling_is_refused_and_not_left_at_its_default(kind):
    with pytest.raises(ValueError, match="there is no field 'topK'; did you mean 'top_k'"):
        converted(kind, {"topK": 5})


def test_a_key_with_an_underscore_in_front_is_no_other_spelling():
    hit = pydantic.create_model("Hit", score=(float, 0))
    assert converted(hit, {"_score": 7}) == hit()


def test_other_unknown_keys_follow_the_models_own_policy():
    assert converted(model_of(1), {"top_k": 5, "topK": 6, "title": "a"}).top_k == 5
    assert converted(model_of(1, extra="ignore"), {"topK": 5}).top_k == 1


def test_an_array_gets_the_dtype_that_is_annotated():
    assert converted(npt.NDArray[np.float32], [0.1, math.inf]).dtype == np.float32
    assert converted(npt.NDArray[np.uint8], [255.0]).dtype == np.uint8
    assert converted(npt.NDArray[np.floating], np.ones(1, "f2")).dtype == np.float16


@pytest.mark.parametrize(
    ("dtype", "number"),
    [(np.uint8, 256), (np.uint8, -1), (np.int64, 0.5), (np.float16, 1e6), (np.float32, 1j)],
)
def test_an_array_is_refused_if_its_annotated_dtype_would_change_it(dtype, number):
    def handler(arrays: list[npt.NDArray[dtype]]):
        return arrays

    (failure,) = testing.run(handler, [np.array([number])])
    assert (type(failure), failure.code) == (TaskFailed, "invalid_input")


@pytest.mark.parametrize("name", ["msgpack", "json"])
def test_a_masked_number_is_none_and_not_its_fill_value(name):
    masked = np.ma.array([1.5, 2.5], mask=[False, True])
    assert codec.decode(codec.encode([masked, masked[1]], name), name) == [[1.5, None], None]


def test_a_table_inside_a_value_keeps_the_labels_of_its_rows():
    sums = pd.DataFrame({"year": [2024, 2024], "n": [1, 2]}).groupby("year").sum()
    twice = sums.reset_index().set_index("year", drop=False)
    rows = [{"year": 2024, "n": 3}]
    assert codec.decode(codec.encode([sums, twice, sums["n"]])) == [rows, rows, {2024: 3}]
