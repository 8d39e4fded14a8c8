"""Models as Ollama's listings describe them."""

import hashlib
from dataclasses import dataclass

from router.dialects.documents import Json
from router.dialects.ollama.answer import timestamp
from router.models.locate import Located

# The release whose API is followed. Clients compare it with the least that they need.
VERSION = "0.33.0"
_NEVER_SECONDS = 200 * 365 * 86400  # Ollama's CLI shows a date this far off as "Forever"
# A server that the router can't look into is taken for a chat server, since clients hide a model that can do nothing.
_ASSUMED_CAPABILITIES = ("completion", "tools")


@dataclass(frozen=True)
class Card:
    name: str  # of a model or an alias
    model_name: str
    kind: str | None
    files: Located

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.model_name}\n{self.files.digest}".encode(errors="replace")).hexdigest()

    def listed(self) -> Json:
        size = {"size": self.files.weights.size_bytes, "modified_at": timestamp(self.files.modified_at)}
        return self._named() | size | {"capabilities": self._capabilities()}

    def running(self, size_bytes: int, now: float, expires_in_seconds: float | None) -> Json:
        """On Apple silicon, all of a model's memory is the GPU's as well."""
        expires_at = now + min(_NEVER_SECONDS, _NEVER_SECONDS if expires_in_seconds is None else expires_in_seconds)
        sizes = {"size": size_bytes, "size_vram": size_bytes, "context_length": self.files.context_length or 0}
        return self._named() | sizes | {"expires_at": timestamp(expires_at)}

    def shown(self) -> Json:
        files = self.files
        architecture = files.architecture or files.details.family or "unknown"
        facts: Json = {"general.architecture": architecture}
        if files.details.parameter_count:
            facts["general.parameter_count"] = files.details.parameter_count
        if files.context_length:
            facts[f"{architecture}.context_length"] = files.context_length
        return {
            "details": self._details(),
            "model_info": facts,
            "capabilities": self._capabilities(),
            "template": files.details.template or "",
            "parameters": f"num_ctx {files.context_length}" if files.context_length else "",
            "modified_at": timestamp(files.modified_at),
        }

    def _named(self) -> Json:
        tagged = self.name if ":" in self.name else f"{self.name}:latest"
        return {"name": tagged, "model": tagged, "digest": self.digest, "details": self._details()}

    def _details(self) -> Json:
        details = self.files.details
        return {
            "parent_model": "",
            "format": details.format or "",
            "family": details.family or "",
            "families": [details.family] if details.family else [],
            "parameter_size": details.parameter_size or "",
            "quantization_level": details.quantization or "",
        }

    def _capabilities(self) -> list[str]:
        return list(self.files.capabilities or (("embedding",) if self.kind == "embedding" else _ASSUMED_CAPABILITIES))
