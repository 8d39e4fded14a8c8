"""What a worker is to load."""

from dataclasses import dataclass

from router.config import Model
from router.models.locate import Located


@dataclass(frozen=True)
class LoadPlan:
    model: Model
    located: Located
    fingerprint: str
    float32: bool
    expected_bytes: int
