"""WebSockets to a real Whisper worker, which tells the router when an utterance is under way."""

import base64
import json
import wave

import pytest

from tests.calls.support import open_socket, shared_router
from tests.support.audio import CLIP, CLIP_WORDS, words
from tests.support.models import WHISPER, snapshot
from tests.support.router import wait_for

pytestmark = pytest.mark.slow

with wave.open(str(CLIP)) as clip:
    RATE, SAMPLES = clip.getframerate(), clip.readframes(clip.getnframes())


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        whisper = {"model": str(snapshot(WHISPER)), "defaults": {"language": "en"}}
        yield router.start(spare_workers=0, default_models={"stt": "whisper"}, models={"whisper": whisper})


def test_a_first_message_without_a_model_gets_the_default_and_a_transcript(router):
    with open_socket(router, "/v1/audio/transcriptions/realtime") as socket:
        socket.send(json.dumps({"sample_rate": RATE}))
        assert json.loads(socket.recv(300))["status"] == "ready"
        socket.send(SAMPLES)
        socket.send(json.dumps({"action": "stop"}))
        results = [json.loads(message) for message in socket]
    assert words(" ".join(each["text"] for each in results if each.get("is_partial") is False)) == CLIP_WORDS
    assert socket.close_code == 1000


def test_an_unload_waits_for_the_utterance_under_way_and_then_closes_with_1013(router, threads):
    with open_socket(router, "/v1/realtime", subprotocols=["realtime"], open_timeout=300) as socket:
        session = {"audio": {"input": {"format": {"type": "audio/pcm", "rate": RATE}}}}
        socket.send(json.dumps({"type": "session.update", "session": session}))
        router.wait_until("whisper", in_flight=0)
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(SAMPLES).decode()}))
        router.wait_until("whisper", in_flight=1)
        unloading = threads.submit(router.unload, "whisper")
        router.wait_until("whisper", state="draining")
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        transcript = wait_for(lambda: json.loads(socket.recv(300)).get("transcript"), 300)
        assert unloading.result().status_code == 204
        assert wait_for(lambda: socket.close_code) == 1013
    assert (words(transcript), socket.subprotocol) == (CLIP_WORDS, "realtime")


@pytest.mark.parametrize("model", [None, "whisper", "gpt-4o-transcribe"])
def test_a_transcription_session_takes_its_model_from_its_update_or_the_default(router, model):
    with open_socket(router, "/v1/realtime?intent=transcription") as socket:
        assert json.loads(socket.recv(60))["type"] == "session.created"
        audio = {"format": {"type": "audio/pcm", "rate": RATE}, "transcription": {"model": model}}
        session = {"type": "transcription", "audio": {"input": audio | {"turn_detection": None}}}
        socket.send(json.dumps({"type": "session.update", "session": session}))
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(SAMPLES).decode()}))
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        assert json.loads(socket.recv(300))["type"] == "session.updated"
        assert words(wait_for(lambda: json.loads(socket.recv(300)).get("transcript"), 300)) == CLIP_WORDS
