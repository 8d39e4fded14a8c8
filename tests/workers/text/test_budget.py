"""Large prompts, images and batches of vectors, on real workers behind a real router."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.models import MINILM, SMOLLM, snapshot
from tests.support.peak import Peak, held_bytes
from tests.support.router import wait_for
from tests.workers.chat.clients import user
from tests.workers.vlm.samples import data_url, tiny_smolvlm

pytestmark = pytest.mark.slow


def within_spare(router, entry, spare_bytes, first_request):
    """Load the model and use it once, then lower the budget to its size and this much more."""
    registry = {"spare_workers": 0, "models": {"m": entry}}
    router.start(**registry)
    first_request().raise_for_status()
    pid = router.model("m")["pid"]
    wait_for(lambda: router.model("m")["charged_bytes"] <= 1.1 * held_bytes(pid))
    rest_bytes = held_bytes(pid)
    router.write(memory_budget=rest_bytes + spare_bytes, **registry)
    wait_for(lambda: router.status()["memory"]["budget_bytes"] == rest_bytes + spare_bytes)
    return pid, rest_bytes


def test_2048_embeddings_stay_within_the_budget_and_the_worker_then_rests(router):
    def embed(texts):
        return router.client.post("/v1/embeddings", json={"model": "m", "input": texts}, timeout=230)

    # In one batch of 512, padded to the long texts, they would take gigabytes.
    texts = [f"{at} " + "word " * 300 * (at % 128 == 0) for at in range(2048)]
    entry = {"model": str(snapshot(MINILM)), "options": {"batch_size": 512}}
    pid, rest_bytes = within_spare(router, entry, 100_000_000, lambda: embed("a"))
    with Peak(pid) as peak:
        data = embed(texts).raise_for_status().json()["data"]
    assert [item["index"] for item in data] == list(range(2048))
    print(f"rest {rest_bytes / 1e6:.0f} MB, peak {peak.bytes / 1e6:.0f} MB")
    assert peak.bytes <= 1.1 * (rest_bytes + 100_000_000)
    assert router.model("m")["pid"] == pid
    for at in (0, 33, 2047):
        np.testing.assert_allclose(data[at]["embedding"], embed(texts[at]).json()["data"][0]["embedding"], atol=1e-4)
    wait_for(lambda: max(held_bytes(pid), router.model("m")["charged_bytes"]) <= 1.1 * rest_bytes)


def test_large_images_are_decoded_in_turn_and_one_that_never_fits_is_refused(router, tmp_path, threads):
    def look(width, height):
        file = io.BytesIO()
        Image.new("L", (width, height), "gray").convert("RGB").save(file, "JPEG")
        content = [{"type": "image_url", "image_url": data_url(file.getvalue(), "image/jpeg")}]
        return router.ask("m", messages=user(content), max_tokens=1)

    (tmp_path / "model").mkdir()
    entry = {"model": str(tiny_smolvlm(tmp_path / "model")), "kind": "vlm"}
    pid, rest_bytes = within_spare(router, entry, 400_000_000, lambda: look(64, 64))
    with Peak(pid) as peak:
        statuses = [answer.status_code for answer in threads.map(look, [4000] * 5 + [8000], [3000] * 5 + [8000])]
    print(f"rest {rest_bytes / 1e6:.0f} MB, peak {peak.bytes / 1e6:.0f} MB")
    assert (statuses, router.model("m")["pid"]) == ([200] * 5 + [507], pid)
    assert peak.bytes <= 1.1 * (rest_bytes + 400_000_000)


def test_an_overlong_prompt_is_refused_in_little_memory_while_a_stream_goes_on(router, threads):
    entry = {"model": str(snapshot(SMOLLM)), "options": {"context_length": 131072}}
    pid, rest_bytes = within_spare(
        router, entry, 200_000_000, lambda: router.ask("m", messages=user("a"), max_tokens=1)
    )
    with Peak(pid) as peak, router.stream("m", messages=user("Count."), stream=True, ignore_eos=True) as stream:
        events = filter(None, stream.iter_lines())
        next(events)
        refusal = threads.submit(router.ask, "m", messages=user("The quick brown fox. " * 400_000))
        while not refusal.done():
            assert '"error"' not in next(events)
    print(f"grew {(peak.bytes - rest_bytes) / 1e6:.0f} MB")
    error = refusal.result().json()["error"]
    assert (error["code"], error["context_length"]) == ("context_length_exceeded", 131072)
    assert error["prompt_tokens"] == pytest.approx(2_000_000, rel=0.01)
    assert peak.bytes - rest_bytes < 200_000_000
