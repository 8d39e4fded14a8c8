"""Text to the phonemes that Kokoro reads: with misaki, which it was trained on, or else with eSpeak alone.

misaki can't be installed on Python 3.13 or later. It also wants a spaCy tagger that is no ordinary dependency, and
left to itself runs pip for it in the middle of a request.
"""

import importlib
import importlib.util
import re
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from workers.audio.upstream import patch, patched
from workers.contract.installing import install_packages
from workers.contract.kinds import EXTRA_MODULES
from workers.runtime.errors import WorkerError

TAGGER = "en_core_web_sm"

# Kokoro's letter for each language, and eSpeak's name for it.
LANGUAGES = {
    "a": "en-us",
    "b": "en-gb",
    "e": "es",
    "f": "fr-fr",
    "h": "hi",
    "i": "it",
    "p": "pt-br",
    "j": "ja",
    "z": "zh",
}
_LETTERS = {name: letter for letter, name in LANGUAGES.items()} | {"en": "a", "fr": "f", "pt": "p"}

# The parts of speech that misaki needs to read these tokens right, in Penn Treebank's notation.
_TAGS = {
    **dict.fromkeys(".!?", "."),
    **dict.fromkeys([":", ";", "-", "--", "—", "\u2013", "...", "…"], ":"),
    **dict.fromkeys("$£€", "$"),
    **dict.fromkeys(["in", "In", "vs", "vs."], "IN"),
    ",": ",",
    "(": "-LRB-",
    ")": "-RRB-",
    "“": "``",
    "”": "''",
    "I": "PRP",
    "a": "DT",
}
_BEFORE_A_VERB = {"to", "i", "we", "you", "they", "will", "would", "can", "could", "should", "must", "please", "n't"}

# Characters for private use stand in for the marks within a number. eSpeak would stop reading at a NUL.
_IN_A_NUMBER = re.compile(r"(?<=\d)[.,](?=\d)")
_HIDDEN, _SHOWN = str.maketrans(".,", "\ue000\ue001"), str.maketrans("\ue000\ue001\0", "., ")

_phonemizers: dict[str, Callable[[str], str]] = {}


def imports() -> list[str]:
    """The installed modules that the first English request would import."""
    modules = [name for name in EXTRA_MODULES["kokoro"] if importlib.util.find_spec(name)]
    return [*modules, "spacy", "spacy.lang.en", "misaki.en", "misaki.espeak"] if _has_misaki() else modules


def phonemizer_for(language: str) -> Callable[[str], str]:
    letter = _LETTERS.get(language.lower(), language.lower())
    if letter not in LANGUAGES:
        raise WorkerError(f"Kokoro has no `lang_code` {language[:50]!r}. Use one of: {', '.join(LANGUAGES)}.")
    if letter not in _phonemizers:
        # phonemizer loads a temporary copy of eSpeak's library, and deletes it in an exit hook that workers skip.
        previous = tempfile.tempdir
        with tempfile.TemporaryDirectory() as tempfile.tempdir:
            try:
                _phonemizers[letter] = _phonemizer(letter)
            finally:
                tempfile.tempdir = previous
    return _phonemizers[letter]


def _has_misaki() -> bool:
    return all(map(importlib.util.find_spec, ["misaki", "spacy", "num2words", *EXTRA_MODULES["kokoro"]]))


def _phonemizer(letter: str) -> Callable[[str], str]:
    name = LANGUAGES[letter]
    if letter in "jz":
        try:
            g2p = getattr(importlib.import_module(f"misaki.{name}"), f"{name.upper()}G2P")()
        except ImportError:
            message = f"This language needs more of misaki. Install it with: {install_packages(f'misaki[{name}]')}"
            raise WorkerError(message, "missing_dependency") from None
    elif not _has_misaki():
        return _espeak(name)
    elif letter in "ab":
        g2p = _english(british=letter == "b")
    else:
        g2p = importlib.import_module("misaki.espeak").EspeakG2P(name)
        _keep_numbers_whole(g2p.backend)
    return lambda text: str(g2p(text)[0] or "")


def _espeak(language: str) -> Callable[[str], str]:
    loader, backends = importlib.import_module("espeakng_loader"), importlib.import_module("phonemizer.backend")
    wrapper = importlib.import_module("phonemizer.backend.espeak.wrapper").EspeakWrapper
    wrapper.set_library(loader.get_library_path())
    wrapper.set_data_path(loader.get_data_path())
    backend = backends.EspeakBackend(
        language, preserve_punctuation=True, with_stress=True, language_switch="remove-flags"
    )
    _keep_numbers_whole(backend)
    return lambda text: " ".join(backend.phonemize([text])).strip()


def _keep_numbers_whole(backend: Any) -> None:
    """phonemizer cuts a text at every mark before eSpeak sees it, so "21.5" would be read as "twenty-one. Five"."""

    def cut(preserve: Any, lines: list[str]) -> tuple[list[str], Any]:
        parts, marks = preserve([_IN_A_NUMBER.sub(lambda mark: mark[0].translate(_HIDDEN), line) for line in lines])
        return [part.translate(_SHOWN) for part in parts], marks

    patch(backend._punctuator, "preserve", lambda preserve: partial(cut, preserve))


def _english(british: bool) -> Any:
    spacy, en, espeak = map(importlib.import_module, ["spacy", "misaki.en", "misaki.espeak"])
    fallback = espeak.EspeakFallback(british=british)
    _keep_numbers_whole(fallback.backend)
    if spacy.util.is_package(TAGGER):
        return en.G2P(british=british, fallback=fallback, unk="")
    tokenize = spacy.blank("en")
    # The constructor would run pip for the tagger, and then load it.
    with (
        patched(spacy.util, "is_package", lambda _: True),
        patched(spacy, "load", lambda *_, **__: lambda text: _tagged(tokenize(text))),
    ):
        return en.G2P(british=british, fallback=fallback, unk="")


def _tagged(tokens: Any) -> Any:
    """Tag by rule. That covers punctuation and amounts, but only guesses at words with two readings, like "record"."""
    for token in tokens:
        if token.text == '"':
            token.tag_ = "``" if token.i == 0 or token.nbor(-1).whitespace_ else "''"
        elif token.text == "-" and not token.whitespace_:
            token.tag_ = "HYPH"
        elif token.text in _TAGS:
            token.tag_ = _TAGS[token.text]
        elif token.like_num:
            token.tag_ = "CD"
        elif token.i == 0 or token.nbor(-1).tag_ in (".", "``"):
            token.tag_ = "DT" if token.text == "A" else "XX"
        else:
            token.tag_ = "VB" if token.nbor(-1).lower_ in _BEFORE_A_VERB else "XX"
    return tokens
