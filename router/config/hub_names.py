"""The ways to name a model on the hub: its id, with a revision or a quantization, or the address of its page."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)

_PATH = r"\w[\w.+-]{0,199}(?:/\w[\w.+-]{0,199}){0,4}"  # no part begins with a dot, so none leaves its folder
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_SHORT = re.compile(rf"({HUB_ID.pattern})(?:@({_PATH}))?(?::({_PATH}))?", re.ASCII)
_PAGE = re.compile(rf"({HUB_ID.pattern})/(?:tree|blob|resolve)/(refs/\w+/\w+|[^/]+)(?:/(.*))?", re.ASCII)
_SHARD = re.compile(r"-\d+-of-\d+$")


@dataclass(frozen=True, slots=True)
class HubName:
    repo_id: str
    revision: str | None = None
    quant: str | None = None  # which of the repo's GGUF models: its quantization, or its file's name

    def __str__(self) -> str:
        revision, quant = f"@{self.revision}" if self.revision else "", f":{self.quant}" if self.quant else ""
        return f"{self.repo_id}{revision}{quant}"

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        if site := _SITE.fullmatch(text.strip()):
            text = site[1].rstrip("/")
            if page := _PAGE.fullmatch(text):
                file = unquote(page[3] or "")
                text = f"{page[1]}@{unquote(page[2])}" + (f":{gguf_stem(file)}" if file.endswith(".gguf") else "")
        elif text.endswith(".gguf") and ":" not in text:
            return None
        if not (parts := _SHORT.fullmatch(text)):
            return None
        repo_id, revision, quant = parts.groups()
        quant = None if quant is None or quant.lower() == "latest" else gguf_stem(quant)
        return cls(repo_id, None if revision == "main" else revision, quant)


def gguf_stem(path: str) -> str:
    """A GGUF model's name within its repo, which is the same for all of its shards."""
    return _SHARD.sub("", path.removesuffix(".gguf"))
