"""Handlers with annotations, and with unusual outputs."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, TypedDict

import msgspec
import numpy as np
import pydantic

if TYPE_CHECKING:
    from decimal import Decimal


class Review(pydantic.BaseModel):
    stars: int


@dataclasses.dataclass
class Plain:
    stars: int


class Struct(msgspec.Struct):
    stars: int


class Mapping(TypedDict):
    stars: int


def model(reviews: list[Review]) -> list[Decimal]:
    return [review.stars + 1 for review in reviews]


class Dataclass:
    def __call__(self, reviews: list[Plain]):
        return [review.stars + 1 for review in reviews]


def struct(reviews: list[Struct]):
    return [review.stars + 1 for review in reviews]


def mapping(reviews: list[Mapping]):
    return [review["stars"] + 1 for review in reviews]


def arrays(rows: list[np.ndarray]):
    return np.stack([row * 2 for row in rows])


def unreadable(amounts: list[Decimal]):
    return amounts
