"""What Whisper's reloads cost on a budget too tight for all three models of a spoken turn."""

import re
from statistics import median

from tests.bench.common import Row
from tests.bench.priority_speed import spoken_turn
from tests.support import main_job

TURNS = 4
# Enough for a spare that imports for Whisper alone, and too little for one that imports for all three.
SPARE_BYTES = 175 * 10**6


def whisper_loads(router, turns):
    """The seconds that each took, and how many were in a warm spare. The speaker pauses until the spare is warm."""
    spoken_turn(router, 0)
    before, seconds = len(router.log), []
    for number in range(turns):
        router.wait_for_spare()
        total = router.metric("load_duration_seconds_sum", model="whisper")
        spoken_turn(router, number + 1)
        seconds.append(router.metric("load_duration_seconds_sum", model="whisper") - total)
    return seconds, len(re.findall(r"loading whisper, .*, in a warm spare", router.log[before:]))


def tight_reloads(router, turns=TURNS):
    """Real Whisper and SmolLM2, and a generated speech model. The baseline is a cap of two on a roomy budget."""
    models = main_job.models(router.folder)
    router.start(max_resident_models=2, models=models)
    roomy, _ = whisper_loads(router, turns)
    router.wait_for_spare()
    budget_bytes = sum(router.model(name)["memory_bytes"] for name in ("chat", "voice")) + SPARE_BYTES
    router.stop()
    router.start(memory_budget=budget_bytes, models=models)
    tight, warm_count = whisper_loads(router, turns)
    router.stop()
    ratio = median(tight) / median(roomy)
    yield Row(
        f"Whisper's reload in each spoken turn, on a budget of {budget_bytes / 1e6:,.0f} MB",
        f"{median(tight):.2f} s, {warm_count} of {turns} in a warm spare",
        f"{median(roomy):.2f} s on a roomy budget",
        f"{ratio:.2f} times",
        "all in a warm spare, and at most 1.5 times",
        warm_count == turns and ratio <= 1.5,
    )
