"""A handler whose input and output is a model with aliases, and with types that JSON lacks."""

from pathlib import Path

from pydantic import BaseModel, Field, HttpUrl, SecretStr, field_serializer


class Query(BaseModel):
    top_k: int = Field(1, alias="topK")
    page_size: int = Field(1, serialization_alias="pageSize")
    site: HttpUrl
    folder: Path
    key: SecretStr

    @field_serializer("key")
    def reveal(self, key):
        return key.get_secret_value()


def double(queries: list[Query]):
    for query in queries:
        query.top_k, query.page_size = 2 * query.top_k, 2 * query.page_size
    return queries
