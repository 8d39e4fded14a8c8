"""Real Whisper and real Kokoro behind a real router, with memory as the operating system sees it."""

import pytest

from tests.support.audio import CLIP_WORDS, words
from tests.support.kokoro import real_kokoro
from tests.support.models import WHISPER, snapshot
from tests.support.peak import Peak, held_bytes
from tests.support.router import wait_for
from tests.workers.audio.clients import clip_pcm, silence, wav

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MB = 10**6


def transcribe(router, audio):
    response = router.client.post(
        "/v1/audio/transcriptions", files={"file": audio}, data={"model": "whisper"}, timeout=800
    )
    return words(response.raise_for_status().json()["text"])


def loaded(router, name):
    """The worker's process and its size at rest."""
    router.load(name).raise_for_status()
    pid = router.model(name)["pid"]
    return pid, held_bytes(pid)


def wait_until_back_at_rest(router, name, pid, resting_bytes):
    wait_for(lambda: max(held_bytes(pid), router.model(name)["charged_bytes"]) < 1.1 * resting_bytes)
    print(f"{held_bytes(pid) // MB} MB afterwards")
    assert router.model(name)["pid"] == pid


def test_whisper_reads_back_what_kokoro_says_and_both_keep_within_the_budget(router, program):
    pytest.importorskip("phonemizer", reason="needs the kokoro extra")
    models = {"kokoro": {"model": str(real_kokoro(program("npm")))}, "whisper": {"model": str(snapshot(WHISPER))}}
    # Both fit at rest, but Kokoro has to have Whisper evicted before it can speak.
    router.start(memory_budget="1150MB", prefetch="off", models=models)
    neighbour, _ = loaded(router, "whisper")
    pid, resting_bytes = loaded(router, "kokoro")
    assert router.model("whisper")["pid"] == neighbour
    with Peak(pid, neighbour) as peak, Peak(pid) as own:
        fields = {"model": "kokoro", "input": "The weather is nice today.", "voice": "af_heart"}
        speech = router.client.post("/v1/audio/speech", json=fields, timeout=800).raise_for_status()
    print(f"Kokoro: {resting_bytes // MB} MB at rest, {own.bytes // MB} MB at its peak, {peak.bytes // MB} MB in all")
    assert resting_bytes + 150 * MB < own.bytes
    assert peak.bytes <= 1150 * MB
    wait_until_back_at_rest(router, "kokoro", pid, resting_bytes)
    assert transcribe(router, speech.content) == "the weather is nice today"


def test_whisper_hears_a_long_recording_in_smaller_pieces_where_room_is_short(router):
    # With the sentence as its prompt, whisper-tiny would also hear it in the silences.
    whisper = {"model": str(snapshot(WHISPER)), "options": {"condition_on_previous_text": False}}
    # By its estimate, these two minutes as one piece would take the worker to about 550 MB.
    router.start(memory_budget="520MB", models={"whisper": whisper})
    pid, resting_bytes = loaded(router, "whisper")
    with Peak(pid) as peak:
        text = transcribe(router, wav((clip_pcm() + silence(26)) * 4))
    print(f"Whisper: {resting_bytes // MB} MB at rest, {peak.bytes // MB} MB at the peak")
    assert text.count(CLIP_WORDS) == 4
    assert peak.bytes <= 520 * MB
    wait_until_back_at_rest(router, "whisper", pid, resting_bytes)
