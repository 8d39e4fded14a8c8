"""A download's progress, as the lines of Ollama's pull. The whole model counts as one layer."""

from router.dialects.documents import Json
from router.dialects.ollama.answer import LinesWriter


class PullWriter(LinesWriter):
    def __init__(self, digest: str) -> None:
        self._digest = digest
        self.done_bytes = self.total_bytes = 0

    def begin(self) -> list[Json]:
        return [{"status": "pulling manifest"}]

    def sign_of_life(self) -> list[Json]:
        if not self.total_bytes:
            return self.begin()
        layer = {"status": f"pulling {self._digest[:12]}", "digest": f"sha256:{self._digest}"}
        return [{**layer, "total": self.total_bytes, "completed": self.done_bytes}]

    def succeed(self) -> list[Json]:
        self.done_bytes = self.total_bytes
        return [*(self.sign_of_life() if self.total_bytes else ()), self.whole()]

    def whole(self) -> Json:
        return {"status": "success"}
