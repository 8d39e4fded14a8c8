"""Checking a request's fields. A route declares its fields as a subclass of one of these."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from workers.runtime.errors import WorkerError, unsupported

ONE_MODEL = "A worker serves one model: set it under `options` in a registry entry of its own."
# For each field that a route refuses: the values that ask for nothing, and what to do instead.
Refusals = Mapping[str, tuple[tuple[object, ...], str]]
ANOTHER_MODEL: Refusals = dict.fromkeys(("adapter", "adapters", "adapter_path", "draft_model"), (("",), ONE_MODEL))


def refuse_unsupported(body: Mapping[str, Any], refusals: Refusals) -> None:
    for name, (harmless, advice) in refusals.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise unsupported(f"this value of `{name}`" if harmless else f"`{name}`", advice)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def present(**values: Any) -> dict[str, Any]:
    return without_nulls(values)


class JsonFields(BaseModel):
    """A JSON object in which each value has its own type, and null means absent. Unknown fields are ignored."""

    # A schema is built on its first use, so that a worker's start pays only for the routes that it serves.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_problem(handler.resolve_ref_schema(schema))
        return schema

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


def _stop_at_first_problem(schema: object) -> None:
    """pydantic would make a record of each wrong item of a list, at many times the item's size."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        schema = [value for key, value in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_problem(part)


def invalid(error: ValidationError) -> WorkerError:
    return WorkerError(f"Correct the request's {describe(error)}")


def describe(error: ValidationError) -> str:
    """The first few problems, each with its field and without the input, which may be huge."""
    problems = [
        f"`{'.'.join(map(str, problem['loc']))[:200]}`: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)[:3]
    ]
    return "; ".join(problems) + "."
