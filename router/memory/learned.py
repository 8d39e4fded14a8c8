"""What earlier runs measured, kept in the user's state folder. Losing it costs a warning and nothing more."""

import json
import logging
import os
import statistics
import tempfile
from pathlib import Path

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

log = logging.getLogger(__name__)

VERSION = 1
RUNS_KEPT = 5
MODELS_KEPT = 2000
FREAK_RATIO = 1.25
HEADROOM = 1.02  # two runs of one model differ by about this much


class Run(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    ready_bytes: PositiveInt
    peak_bytes: PositiveInt
    load_seconds: NonNegativeFloat


class History(BaseModel):
    name: str
    runs: list[Run] = Field(min_length=1)

    @property
    def least_bytes(self) -> int:
        return min(run.ready_bytes for run in self.runs)

    @property
    def load_seconds(self) -> float:
        return statistics.median(run.load_seconds for run in self.runs)

    def expected_bytes(self, pinned: bool) -> int:
        """The highest recent peak, unless it stands alone far above the rest."""
        peaks = sorted((run.peak_bytes for run in self.runs), reverse=True)
        if pinned:
            # A pin keeps its charge for good, so even the only peak on record needs a second run to confirm it.
            peaks.append(self.least_bytes)
        freak = len(peaks) > 1 and peaks[0] > peaks[1] * FREAK_RATIO
        return int(peaks[1 if freak else 0] * HEADROOM)


class _File(BaseModel):
    version: int = VERSION
    working_set_bytes: PositiveInt | None = None
    models: dict[str, History] = {}  # by fingerprint, the latest last


class _NewerFormat(ValueError):
    pass


def state_folder() -> Path:
    return Path(os.environ.get("MLX_SWAP_STATE_DIR") or platformdirs.user_state_dir("mlx-swap")).expanduser()


class Learned:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "learned.json"
        self._warned = False
        self._changed: set[str] = set()
        try:
            stored = self._read()
        except (OSError, ValueError) as error:
            log.warning("ignoring %s (%s); model sizes will be learned afresh", self.path, str(error).split("\n")[0])
            stored = _File()
        self.working_set_bytes = stored.working_set_bytes
        self.histories = stored.models

    def record(self, fingerprint: str, name: str, run: Run) -> None:
        """Add a run, or note that one already added has changed."""
        history = self.histories.get(fingerprint)
        earlier = [other for other in history.runs if other is not run] if history else []
        self.histories[fingerprint] = History(name=name, runs=[*earlier, run][-RUNS_KEPT:])
        self._changed.add(fingerprint)

    def take_changes(self) -> dict[str, History]:
        changed, self._changed = self._changed, set()
        return {key: self.histories[key].model_copy(deep=True) for key in changed}

    def save(self, changes: dict[str, History]) -> None:
        """Blocks. Merges into the file as it stands, which another router of this user may have written."""
        try:
            try:
                stored = self._read()
            except _NewerFormat:
                return
            except ValueError:
                stored = _File()
            kept = [item for item in stored.models.items() if item[0] not in changes]
            stored.models = dict([*kept, *changes.items()][-MODELS_KEPT:])
            stored.working_set_bytes = self.working_set_bytes or stored.working_set_bytes
            self._write(stored.model_dump_json(indent=1))
        except OSError as error:
            if not self._warned:
                log.warning("can't write %s (%s); model sizes won't survive a restart", self.path, error.strerror)
            self._warned = True

    def _read(self) -> _File:
        try:
            data = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return _File()
        except RecursionError as error:
            raise ValueError("nested too deeply") from error
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise _NewerFormat(f"format {version} is from a newer mlx-swap")
        return _File.model_validate(data)

    def _write(self, text: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, prefix=".learned-")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(descriptor)
            os.replace(name, self.path)
        finally:
            Path(name).unlink(missing_ok=True)
