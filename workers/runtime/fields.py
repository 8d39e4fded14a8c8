"""Checking a request's fields. A route declares its fields as a subclass of one of these."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from workers.runtime.errors import WorkerError


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def present(**values: Any) -> dict[str, Any]:
    return without_nulls(values)


class JsonFields(BaseModel):
    """A JSON object in which each value has its own type, and null means absent. Unknown fields are ignored."""

    # A schema is built on its first use, so that a worker's start pays only for the routes that it serves.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return value
        return {name: item for name, item in value.items() if not cls.is_absent(item)}

    @classmethod
    def is_absent(cls, value: object) -> bool:
        return value is None

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise invalid(error) from None


class FormFields(JsonFields):
    """Fields that may come from a form or a query, where numbers and flags are text and an empty one is absent."""

    model_config = ConfigDict(strict=False)

    @classmethod
    def is_absent(cls, value: object) -> bool:
        return value is None or value == ""


def invalid(error: ValidationError) -> WorkerError:
    return WorkerError(f"Correct the request's {describe(error)}")


def describe(error: ValidationError) -> str:
    """The first few problems, each with its field and without the input, which may be huge."""
    problems = [
        f"`{'.'.join(map(str, problem['loc']))[:200]}`: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)[:3]
    ]
    return "; ".join(problems) + "."
