"""What a handler's annotation makes of its inputs, and what it may return."""

import dataclasses
import datetime
import functools
from collections.abc import MutableSequence, Sequence
from typing import Annotated, Any, List, NewType, NotRequired, Optional, TypedDict, TypeVar  # noqa: UP035

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
from typing_extensions import TypeAliasType

from jitney import TaskFailed, testing
from jitney.base.values import codec
from jitney.worker.runtime.values.annotations import converter_for

T = TypeVar("T")
PNG, PNG_64 = b"\x89PNG\xff\xfe", "iVBOR//+"


class Item(pydantic.BaseModel):
    stars: int


class Struct(msgspec.Struct):
    stars: int


class Mapping(TypedDict):
    stars: int


def scale(factor: "int", items: "list[Item]", offset: "Unknown" = 0):  # noqa: F821
    return [factor * item.stars + offset for item in items]


def twice(items: list[Item]):
    return scale(2, items)


def passing(function):
    return functools.wraps(function)(lambda *args, **keywords: function(*args, **keywords))


def renaming(function):
    return functools.wraps(function)(lambda batch: function(batch))


def supplying(function):
    return functools.wraps(function)(lambda items: function(2, items))


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args):
        return self.__wrapped__(*args)


class Methods:
    class Inner(Item):
        pass

    def __call__(this, items: "list[Inner]"):  # noqa: N805
        return twice(items)

    @passing
    def scale(self, factor, items: "list[Item]"):
        return scale(factor, items)

    @classmethod
    def of_class(cls, items: "list[Item]"):
        return twice(items)

    def list(self): ...


class Heir(Methods):
    pass


class Static:
    __call__ = staticmethod(twice)


class Partial:
    __call__ = functools.partialmethod(Methods.scale, 2)


def made_in_a_function():
    class Local(Item):
        pass

    def handler(items: "list[Local]"):
        return twice([item for item in items if isinstance(item, Local)])

    return handler


def outputs(handler, inputs):
    return [
        one.code if isinstance(one, TaskFailed) else one for one in testing.run(handler, inputs)
    ]


def converted(annotation, value):
    def handler(items: annotation): ...

    return converter_for(handler, pytest.fail)(value)


WRAPPED = {
    "partial": functools.partial(scale, 2),
    "partial with a keyword": functools.partial(scale, 2, offset=0),
    "partial of a decorated partial": functools.partial(passing(functools.partial(scale, 2))),
    "partial of a decorated method": functools.partial(Methods().scale, 2),
    "partial of an object": functools.partial(Methods()),
    "partialmethod": Partial(),
    "decorator": passing(passing(twice)),
    "decorator with a name of its own": renaming(twice),
    "decorator that supplies an argument": supplying(scale),
    "decorator that is a class": Decorator(twice),
    "decorated object": passing(Methods()),
    "inherited method, with a class of its class": Heir(),
    "class method": Methods.of_class,
    "static method": Static(),
    "closure": made_in_a_function(),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_an_annotation_counts_however_the_handler_is_wrapped(name):
    assert outputs(WRAPPED[name], [{"stars": 3}, {"stars": "many"}]) == [6, "invalid_input"]


def test_an_annotation_counts_behind_what_torch_wraps_around_it():
    import torch

    class Module(torch.nn.Module):
        @torch.inference_mode()
        def forward(self, items: list[Item]): ...

    for handler in (torch.no_grad()(twice), Module(), functools.partial(Module())):
        assert converter_for(handler, pytest.fail)({"stars": 3}) == Item(stars=3)


@pytest.mark.parametrize(
    "annotation",
    [
        List["Item"],  # noqa: UP006
        Optional[list[Item]],  # noqa: UP045
        "list[Item] | None",
        list[Item] | Item,
        list[int] | Sequence[Item],
        Annotated[list[Item], "a batch"],
        list[Annotated[Item, "one"]],
        tuple[Item, ...],
        MutableSequence[Item],
        NewType("Batch", list[Item]),
        TypeAliasType("Batch", list[Item]),
        TypeAliasType("Batch", list[T], type_params=(T,))[Item],
        TypeVar("Batch", bound=Sequence[Item]),
        list[TypeVar("One", bound=Item)],
    ],
    ids=str,
)
def test_an_annotation_counts_however_it_is_written(annotation):
    assert converted(annotation, {"stars": "3"}) == Item(stars=3)


def test_structs_typed_dicts_and_arrays_are_made_inside_other_types():
    class Scan(pydantic.BaseModel, arbitrary_types_allowed=True):
        pixels: np.ndarray

    class Trace(msgspec.Struct):
        values: npt.NDArray[np.float32]

    class Outer(TypedDict):
        type: NotRequired[list[Mapping | None]]

    one = {"stars": 3}
    assert converted(list[Struct | None], one) == Struct(3)
    assert converted(list[dict[str, list[Struct]]], {"a": [one]}) == {"a": [Struct(3)]}
    assert converted(list[Outer], {"type": [{"stars": "3"}, None]}) == {"type": [one, None]}
    assert converted(list[Annotated[np.ndarray, "rgb"] | None], [1, 2]).shape == (2,)
    assert converted(list[Scan], {"pixels": [[1, 2]]}).pixels.shape == (1, 2)
    assert converted(list[Trace], {"values": [1.5]}).values.shape == (1,)
    with pytest.raises(ValueError, match="stars"):
        converted(list[Struct | None], {"stars": "many"})


@pytest.mark.parametrize("annotation", [list, Any, list[Any], list[Item] | list, np.ndarray])
def test_an_annotation_that_allows_anything_checks_nothing(annotation):
    def handler(items: annotation): ...

    assert converter_for(handler, pytest.fail) is None


def test_an_unknown_name_is_warned_of_behind_a_wrapper_and_inside_a_model():
    class Order(pydantic.BaseModel):
        price: "Unknown"  # noqa: F821

    def inside(orders: list[Order]): ...

    class Bill(msgspec.Struct):
        price: "Unknown"  # noqa: F821

    def inside_struct(bills: list[Bill]): ...

    for handler in (functools.partial(scale, 2, []), inside, inside_struct):
        warnings = []
        assert converter_for(handler, warnings.append) is None
        assert "Unknown" in warnings[0]


class Photo(pydantic.BaseModel):
    data: bytes = pydantic.Field(alias="type", max_length=len(PNG))
    more: list["Photo"] = []


@dataclasses.dataclass
class Plain:
    data: bytes


class Packed(msgspec.Struct):
    data: bytes


class Keyed(TypedDict):
    data: bytes | None


@pytest.mark.parametrize("sent", [PNG, PNG_64, "iVBO\r\nR__-\n"], ids=["raw", "base64", "wrapped"])
def test_base64_in_place_of_bytes_is_decoded_wherever_it_is(sent):
    assert converted(list[bytes], sent) == PNG
    assert converted(list[dict[str, tuple[bytes, ...]]], {"a": [sent]}) == {"a": (PNG,)}
    assert converted(list[Plain], {"data": sent}).data == PNG
    assert converted(list[Keyed], {"data": sent}) == {"data": PNG}
    photo = converted(list[Photo], {"type": sent, "more": [{"type": sent}]})
    assert (type(photo), photo.data, photo.more[0].data) == (Photo, PNG, PNG)
    assert converted(list[Packed], {"data": PNG_64}).data == PNG


def test_text_that_is_not_base64_is_refused_and_text_with_another_use_is_left_alone():
    class Own(pydantic.BaseModel):
        either: bytes | str
        encoded: pydantic.Base64Bytes
        by_hand: Annotated[bytes, pydantic.BeforeValidator(bytes.fromhex)]

    class Hex(pydantic.BaseModel, val_json_bytes="hex"):
        data: bytes

    own = converted(list[Own], {"either": "abcd", "encoded": PNG_64, "by_hand": "abcd"})
    assert (own.either, own.encoded, own.by_hand) == ("abcd", PNG, b"\xab\xcd")
    assert converted(list[Hex], {"data": "abcd"}).data == b"\xab\xcd"
    for text in ("hello world!", "hello", "é"):
        with pytest.raises(ValueError, match=r"input\.type: .* must be base64"):
            converted(list[Photo], {"type": text})
    assert Photo(type=PNG_64[:4]).data == b"iVBO"


NOON = datetime.datetime(2024, 5, 1, 12, tzinfo=datetime.UTC)
RETURNED = {
    "texts": (np.array(["a", "b"]), ["a", "b"]),
    "rows of texts": (np.array([["a", "b"], ["c", "d"]]), [["a", "b"], ["c", "d"]]),
    "texts of any length": (np.array([["a"], ["b"]], "T"), [["a"], ["b"]]),
    "objects": (np.array([["a", np.int64(1)], [None, {}]], object), [["a", 1], [None, {}]]),
    "texts in an output": ([{"top": np.array(["a"])}, np.array("b")], [{"top": ["a"]}, "b"]),
    "records": (
        np.array([("a", 1), ("b", 2)], [("word", "U1"), ("n", "i4")]),
        [{"word": "a", "n": 1}, {"word": "b", "n": 2}],
    ),
    "times": (np.array(["2024-05-01T12", "NaT"], "M8[ns]"), ["2024-05-01T12:00:00", None]),
    "series": (pd.Series([1.5, 2.5], index=[1, 0]), [1.5, 2.5]),
    "series with a gap": (pd.Series([1, None], dtype="Int64"), [1, None]),
    "series of times": (pd.Series([NOON, None]), [NOON, None]),
    "index": (pd.Index(["a", "b"]), ["a", "b"]),
    "categories": (pd.cut([1, 5], [0, 2, 9]), ["(0, 2]", "(2, 9]"]),
    "table": (
        pd.DataFrame({"id": [2**60 + 1, 2], "score": [0.5, 1.5]}, index=["x", "x"]),
        [{"id": 2**60 + 1, "score": 0.5}, {"id": 2, "score": 1.5}],
    ),
    "table in an output": ([pd.DataFrame({"a": [1]}), pd.DataFrame()], [[{"a": 1}], []]),
    "series in an output": ([pd.Series({"a": 1}), pd.Series([1, 2])], [{"a": 1}, [1, 2]]),
}


@pytest.mark.parametrize("name", RETURNED)
def test_what_numpy_and_pandas_return_gives_an_output_for_each_row(name):
    returned, expected = RETURNED[name]
    assert outputs(lambda _: returned, [0, 1]) == expected
    as_json = [codec.encode(row, "json") for row in codec.as_rows(returned)]
    assert as_json == [codec.encode(row, "json") for row in expected]


def test_what_scikit_learn_returns_gives_an_output_for_each_row():
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB

    texts, words = ["good good", "bad"], CountVectorizer()
    model = MultinomialNB().fit(words.fit_transform(texts), pd.Series(["yes", "no"]))
    assert outputs(lambda some: model.predict(words.transform(some)), texts) == ["yes", "no"]
    for handler in (
        lambda some: words.transform(some),
        lambda some: words.transform(some).todense(),
    ):
        assert [row.tolist() for row in outputs(handler, texts)] == [[0, 2], [1, 0]]


def test_a_table_loses_no_column_in_silence():
    (failure,) = testing.run(lambda _: pd.DataFrame([[1, 2]], columns=["a", "a"]), [0])
    assert "'a' cannot be there twice" in failure.message
