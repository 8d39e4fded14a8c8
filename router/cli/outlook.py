"""What `show`, `search` and `pull` know of a model, on disk or on the hub, and the verdict on it."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from router.config import Config, Model
from router.memory.learned import Learned, state_folder
from router.models import preview, sketch
from router.models.hub_listing import Order
from router.models.locate import Located, find, locate_all, why_unusable
from router.models.names import listed_models
from router.models.preview import Preview
from router.models.sizing import Sizing
from router.models.verdict import Room, Verdict, judge


@dataclass(frozen=True)
class Outlook:
    model: Model
    files: Located | None
    problem: str | None  # why it can't run here
    verdict: Verdict | None
    on_hub: Preview | None = None

    @property
    def objection(self) -> str | None:
        return self.problem or (self.verdict.sentence if self.verdict and not self.verdict.fits else None)


class Judge:
    def __init__(self, config: Config, status: dict[str, Any] | None = None) -> None:
        """With a running router's status, its budget and pins count, since flags may have set them."""
        pins = []
        status = None if status and "machines" in status else status  # a front's budget is no one machine's
        if status:
            budget = {"memory_budget": status["memory"]["budget_bytes"] or math.inf}
            config = Config(config.settings.model_copy(update=budget), config.path, config.document)
        else:
            pins = [model for model in listed_models(config).values() if model.entry.pinned]
        located = {name: files for name, files in locate_all(pins).items() if isinstance(files, Located)}
        self._sizing = Sizing(config, Learned(state_folder()), located)
        self.room = Room(self._sizing.budget_bytes, _pins_of(status) if status else self._sizing.pinned_bytes())

    def on_disk(self, model: Model) -> Outlook | None:
        """None if it has to be downloaded. It asks the network nothing."""
        if (found := find(model)) is None or (model.hub and not model.folder and not model.builtin):
            return None
        return self._outlook(model, found if isinstance(found, Located) else None, why_unusable(found))

    def on_hub(self, model: Model) -> Outlook:
        """Raises DownloadFailed. It fetches no weights."""
        env = model.entry.env
        with tempfile.TemporaryDirectory(prefix="mlx-swap-") as folder:
            sketch.write(Order.of(model), Path(folder), token=env.get("HF_TOKEN"), endpoint=env.get("HF_ENDPOINT"))
            seen = preview.read(model, Path(folder), self._fits)
        return self._outlook(seen.model, seen.files, seen.problem, seen)

    def _fits(self, model: Model, files: Located) -> bool:
        return judge(model, files, self._sizing, self.room).fits

    def _outlook(
        self, model: Model, files: Located | None, problem: str | None, seen: Preview | None = None
    ) -> Outlook:
        is_sized = files and (files.weights.size_bytes or model.entry.memory)
        verdict = judge(model, files, self._sizing, self.room) if files and is_sized else None
        return Outlook(model, files, problem, verdict, seen)


def _pins_of(status: dict[str, Any]) -> dict[str, int]:
    return {
        model["id"]: model["memory_bytes"] - model["cached_bytes"] or model["expected_bytes"] or 0
        for model in status["models"]
        if model["pinned"]
    }
