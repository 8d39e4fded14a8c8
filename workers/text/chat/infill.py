"""Filling in the middle: the markers with which code models are given what follows a gap."""

from collections.abc import Mapping

from workers.runtime.errors import unsupported

# Each family's markers, and the prompt that they make.
_FORMS = {
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"): "{0}{before}{1}{after}{2}",  # Qwen, Granite, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"): "{0}{before}{1}{after}{2}",  # StarCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"): "{0}{before}{1}{after}{2}",  # noqa: RUF001 (DeepSeek)
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"): "{0}{before}{1}{after}{2}",  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"): "{0} {before}{1}{after}{2}",  # Code Llama
    ("[PREFIX]", "[SUFFIX]"): "{1}{after}{0}{before}",  # Codestral
}
# A chat model's own end token closes a turn. It ends a gap with one of these.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "▁<EOT>",
)


def prompt(before: str, after: str, added: Mapping[str, int]) -> tuple[str, frozenset[int]]:
    """The prompt, and the further tokens that end its answer."""
    for markers, form in _FORMS.items():
        if all(marker in added for marker in markers):
            ends = frozenset(added[marker] for marker in (*markers, *_ENDS) if marker in added)
            return form.format(*markers, before=before, after=after), ends
    raise unsupported("`suffix`", "Its tokenizer has no fill-in-the-middle tokens: use a code model.")
