"""Request fields and options that mean the same to both text backends."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from workers.errors import ApiError
from workers.text.old_refusals import describe, invalid, unsupported

DEFAULT_MAX_TOKENS = 4096

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Penalty = Annotated[float, Field(ge=-100, le=100)]
Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)]

_ONE_MODEL = "A worker serves one model: set it under `options` in a registry entry of its own."

# Fields that would change the answer, and that neither backend acts on: the values that ask for nothing, and advice.
Refusals = Mapping[str, tuple[tuple[object, ...], str]]
REFUSED: Refusals = {
    "n": ((1,), "Send one request for each answer; they are batched."),
    "best_of": ((1,), "Send one request for each answer; they are batched."),
    "functions": (([],), "Use `tools`."),
    "function_call": (("none",), "Use `tools` and `tool_choice`."),
    "modalities": ((["text"],), "Answers are text; send them to a `tts` model for speech."),
    "audio": ((), "Answers are text; send them to a `tts` model for speech."),
    "web_search_options": ((), "Offer search as a function in `tools`."),
    "adapters": (("",), _ONE_MODEL),
    "adapter_path": (("",), _ONE_MODEL),
    "draft_model": (("",), _ONE_MODEL),
    **dict.fromkeys(
        ("grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        ((), "Use `response_format` on a model of kind `vlm`."),
    ),
}

# Arguments of transformers' `apply_chat_template` itself. They would replace the template or reshape its tokens.
_NOT_TEMPLATE_VARIABLES = frozenset(
    {"chat_template", "conversation", "messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "processor_kwargs"}
)


def refuse_unsupported(body: Mapping[str, Any], refusals: Refusals) -> None:
    for name, (harmless, advice) in refusals.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise unsupported(f"this value of `{name}`" if harmless else f"`{name}`", advice)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Fields(BaseModel):
    """A JSON object in which null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        return without_nulls(value) if isinstance(value, dict) else value

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise invalid(error) from None


class Sampling(Fields):
    """Both backends sample for a whole batch at once, so a value that raises there would end other requests too."""

    stream: bool = False
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    stop: Stops = []
    logit_bias: dict[Annotated[int, Field(strict=False, ge=0)], Penalty] = {}
    repetition_penalty: Annotated[float, Field(ge=0, le=100)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_context_size: Count = 20
    presence_context_size: Count = 20
    frequency_context_size: Count = 20
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name in value:
            if name in _NOT_TEMPLATE_VARIABLES or name.startswith("return_"):
                raise ValueError(f"only the template's own variables may be set, and {name!r} is not one")
        return value

    def made_safe(self, vocabulary_size: int) -> Self:
        """The same request, in values at which the samplers neither divide by zero nor index out of bounds."""
        if any(token >= vocabulary_size for token in self.logit_bias):
            raise ApiError(f"`logit_bias` takes this model's own token ids, which are below {vocabulary_size}.")
        changes: dict[str, Any] = {}
        if self.top_k is not None and not 0 < self.top_k < vocabulary_size:
            changes["top_k"] = 0
        if any(value is not None and value < 1e-4 for value in (self.temperature, self.top_p)):
            changes.update(temperature=0.0, top_p=1.0)
        if self.seed is not None:
            changes["seed"] = self.seed % 2**32
        return self.model_copy(update=changes)


class Options(BaseModel):
    """A model's `options` in the registry."""

    model_config = ConfigDict(extra="forbid")


OptionsT = TypeVar("OptionsT", bound=Options)


def read_options(schema: type[OptionsT], options: Mapping[str, Any], kind: str) -> OptionsT:
    if unknown := sorted(options.keys() - schema.model_fields.keys()):
        known = ", ".join(sorted(schema.model_fields)) or "no options"
        raise ValueError(f"unknown option {unknown[0]!r}. A model of kind {kind} takes {known}.")
    try:
        return schema.model_validate(without_nulls(options))
    except ValidationError as error:
        raise ValueError(f"correct the option {describe(error)}") from None
