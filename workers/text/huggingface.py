"""Workarounds for transformers, which both text backends use for tokenizers and processors."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NoReturn

_UNTRUSTED = (
    "this model needs to run code from its own files. If you trust them, set trust_remote_code: true for it in the "
    "registry."
)


def warm(architecture: str | None) -> Iterator[object]:
    """transformers imports most of itself on first use, which would otherwise be in the middle of a load."""
    # The backends set this too, but after the import here. Without it, every start warns that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    for name in ("numpy", "huggingface_hub.hf_api", "transformers", "transformers.models.auto.tokenization_auto"):
        yield import_module(name)
    from tokenizers import Tokenizer, models
    from transformers import CONFIG_MAPPING, PreTrainedTokenizerFast
    from transformers.models.auto import tokenization_auto

    # Using a tokenizer once imports jinja and whatever else a first request would.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, unk_token="a")))
    yield tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template="{{ messages[0].content }}")
    # A checkpoint names its own tokenizer class, which often isn't its architecture's.
    for name in ("GPT2Tokenizer", "LlamaTokenizer", tokenization_auto.TOKENIZER_MAPPING_NAMES.get(architecture)):
        yield name and tokenization_auto.tokenizer_class_from_name(name)
    if architecture in CONFIG_MAPPING:
        yield CONFIG_MAPPING[architecture]


def govern_remote_code(trusted: bool, config: dict[str, Any]) -> list[Exception]:
    """Let the registry alone decide whether a model's own code runs.

    mlx-vlm passes `trust_remote_code=True` for most processors, and elsewhere neither backend passes anything, at
    which transformers asks on the terminal. Refusals are added to the list that this returns, because a loader that
    tries several classes reports only that none worked.
    """
    if config.get("model_file") and not trusted:
        raise PermissionError(_UNTRUSTED)
    dynamic = import_module("transformers.dynamic_module_utils")
    # Both are read before they are replaced, so that a release which renames one fails the load.
    original, _ = dynamic.resolve_trust_remote_code, dynamic.get_class_in_module
    refusals: list[Exception] = []

    def refuse(*_: Any, **__: Any) -> NoReturn:
        refusals.append(PermissionError(_UNTRUSTED))
        raise refusals[-1]

    def decide(
        trust_remote_code: bool | None, model_name: str, has_local_code: bool, has_remote_code: bool, *_: Any, **__: Any
    ) -> bool:
        needed = has_remote_code and not has_local_code
        if needed and not trusted:
            refuse()
        return trusted and (needed or bool(trust_remote_code))

    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get("resolve_trust_remote_code") is original:
            vars(module)["resolve_trust_remote_code"] = decide
    if not trusted:
        # The one function that executes such a file, for any caller that doesn't ask first.
        vars(dynamic)["get_class_in_module"] = refuse
    return refusals
