"""Which of a repo's GGUF files a quantization's name means. It works on names alone, on the hub or on disk."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from router.config.hub_names import gguf_stem
from router.models import gguf

# With none named, the first that fits is taken: the usual choice, its neighbours, and then ever smaller ones.
COMMON = ("Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_XS", "IQ4_NL", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "Q3_K_M", "Q3_K_S", "Q2_K")
_UNQUANTIZED = ("F16", "BF16", "FP16", "F32")
_LABEL = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?![a-z0-9])", re.IGNORECASE)
_MOST_NAMED = 30


def models(files: Iterable[str]) -> dict[str, list[str]]:
    """The shards of each GGUF model, by its stem."""
    found: dict[str, list[str]] = {}
    for name in sorted(files):
        if gguf.is_model(PurePosixPath(name)):
            found.setdefault(gguf_stem(name), []).append(name)
    return found


def label(stem: str) -> str:
    return next(reversed(_LABEL.findall(stem)), "")


def matching(stems: Iterable[str], quant: str) -> list[str]:
    """By the best way that finds any: the whole stem, the file's name, its label, and its label without a prefix."""
    stems, wanted = list(stems), quant.casefold()
    forms = (str, lambda stem: stem.rpartition("/")[2], label, lambda stem: label(stem).rpartition("-")[2])
    matches = ([stem for stem in stems if form(stem).casefold() == wanted] for form in forms)
    return next(filter(None, matches), [])


def candidates(stems: Iterable[str], quant: str | None) -> list[str]:
    """The stems that the name may mean, the best first. Raises LookupError, with the choices."""
    stems = list(stems)
    if not stems:
        raise LookupError("it has no GGUF model")
    if quant is None and len(stems) == 1:
        return stems
    wanted = [quant] if quant else [*COMMON, *_UNQUANTIZED]
    found = [matched for each in wanted if (matched := matching(stems, each))]
    if found and len(found[0]) == 1:
        return [matched[0] for matched in found if len(matched) == 1]
    if quant and not found:
        raise LookupError(f"it has no {quant}. {choices(stems)}")
    raise LookupError(f"it has several GGUF models. {choices(found[0] if quant else stems)}")


def choices(stems: list[str]) -> str:
    names = [shortest(stems, stem) for stem in stems[:_MOST_NAMED]]
    return f"Put one of these after its id and a colon: {', '.join(names)}{', ...' if stems[_MOST_NAMED:] else ''}"


def shortest(stems: list[str], stem: str) -> str:
    return label(stem) if label(stem) and matching(stems, label(stem)) == [stem] else stem


def projector(files: Iterable[str]) -> str | None:
    """The one for images. Half precision is the usual choice."""
    found = sorted(name for name in files if gguf.is_projector(PurePosixPath(name)))
    return min(found, key=lambda name: label(gguf_stem(name)).upper() != "F16", default=None)
