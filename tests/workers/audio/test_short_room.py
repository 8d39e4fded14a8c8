"""A live utterance that has no room, behind a real router. Unlike an upload, it can't be queued again."""

import base64
import json

import pytest

from tests.calls.support import open_socket
from tests.support.router import wait_for
from tests.workers.audio.clients import clip_pcm, receive_until

pytestmark = pytest.mark.slow

BUDGET_MB = 500
APPEND = json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(clip_pcm(24_000)).decode()})


@pytest.fixture
def crowded(router, nemotron_folder):
    """`ears` is loaded, and `neighbour` holds all but 30 MB of the rest."""
    models = {
        "ears": {"model": str(nemotron_folder)},
        "neighbour": router.standin("neighbour"),
        "urgent": router.standin("urgent", priority="high", memory="100MB"),
    }
    router.start(memory_budget=f"{BUDGET_MB}MB", models=models, prefetch="off", spare_workers=0, fair_wait=0.2)
    for name in ("ears", "neighbour"):
        router.load(name).raise_for_status()

    def free_mb():
        return BUDGET_MB - sum(model["charged_bytes"] or 0 for model in router.status()["models"]) // 10**6

    router.ask("neighbour", allocate_mb=free_mb() - 30).raise_for_status()
    wait_for(lambda: free_mb() < 60)
    return router


def until(socket, ending):
    return receive_until(socket, lambda event: event["type"].endswith(ending))[-1]


def test_it_gets_a_busy_neighbours_room_once_that_has_drained(crowded):
    with open_socket(crowded, "/v1/realtime?model=ears") as socket:
        crowded.wait_until("ears", in_flight=0)
        with crowded.stream("neighbour", chunks=2, hang_after=1):
            socket.send(APPEND)
            socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
            crowded.wait_until("neighbour", state="draining")
        assert until(socket, "completed")["transcript"].startswith("hello")


def test_it_fails_when_its_worker_must_make_way_and_holds_up_nobody_though_it_is_never_committed(crowded):
    with (
        crowded.stream("neighbour", chunks=2, hang_after=1),
        open_socket(crowded, "/v1/realtime?model=ears") as socket,
    ):
        socket.send(APPEND)
        crowded.wait_until("neighbour", state="draining")
        assert crowded.client.delete("/v1/models", params={"model_name": "ears"}, timeout=20).status_code == 204
        assert until(socket, "failed")["error"]["code"] == "handed_back"
        assert wait_for(lambda: socket.close_code) == 1013
