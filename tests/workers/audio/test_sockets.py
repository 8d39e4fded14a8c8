import base64
import json

import pytest
from openai.types.realtime import ConversationItemInputAudioTranscriptionCompletedEvent
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK

from tests.support.audio import CLIP_WORDS, words
from tests.workers.audio.clients import clip_pcm, receive_until, silence
from workers.contract.protocol import MODEL_HEADER, SOCKET_BUSY, SOCKET_IDLE

pytestmark = pytest.mark.slow

CAPTIONS = "/v1/audio/transcriptions/realtime"


def until_idle(socket):
    """The messages of one utterance, which the router's markers must bracket."""
    first, *messages, _ = receive_until(socket, lambda message: message == SOCKET_IDLE)
    assert first == SOCKET_BUSY
    return messages


def exchange(socket, **message):
    socket.send(json.dumps(message))
    return json.loads(socket.recv(timeout=60))


def in_chunks(pcm, size=4001):
    return [pcm[offset : offset + size] for offset in range(0, len(pcm), size)]


def append(socket, pcm):
    for chunk in in_chunks(pcm):
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(chunk).decode()}))


def update(socket, **settings):
    return exchange(socket, type="session.update", session={"audio": {"input": settings}})


def kinds(events):
    return [event["type"].rpartition(".")[2] for event in events]


def test_captions_give_a_partial_result_and_then_the_whole_utterance(whisper):
    with whisper.socket(CAPTIONS) as socket:
        assert exchange(socket, model="any", sample_rate=44_100, language=None)["status"] == "ready"
        for chunk in in_chunks(silence(1, 44_100) + clip_pcm(44_100) + silence(1, 44_100)):
            socket.send(chunk)
        messages = until_idle(socket)
    assert kinds(messages) == ["delta", "complete"] * 2
    assert [message["is_partial"] for message in messages[1::2]] == [True, False]
    assert words(messages[-2]["delta"]) == words(messages[-1]["text"]) == CLIP_WORDS


def test_stopping_captions_transcribes_what_was_left(whisper):
    with whisper.socket(CAPTIONS) as socket:
        exchange(socket, streaming=False, language="en")
        socket.send(clip_pcm())
        socket.send(json.dumps({"action": "stop"}))
        last = until_idle(socket)[-1]
        with pytest.raises(ConnectionClosedOK):
            socket.recv(timeout=60)
    assert last.keys() == {"text", "segments", "language", "is_partial"}
    assert (words(last["segments"][0]["text"]), last["is_partial"]) == (CLIP_WORDS, False)


def test_a_client_that_goes_quiet_in_mid_speech_lets_the_model_go(nemotron):
    with nemotron.socket(CAPTIONS) as socket:
        exchange(socket)
        socket.send(clip_pcm()[:32_000])
        assert [message["is_partial"] for message in until_idle(socket)] == [False]


def test_unbroken_speech_is_captioned_every_few_seconds(nemotron):
    with nemotron.socket(CAPTIONS) as socket:
        exchange(socket)
        socket.send(clip_pcm()[:96_000] * 7)
        assert until_idle(socket)[-1]["segments"][-1]["end"] < 15.5


def test_silence_never_marks_the_socket_busy(nemotron):
    with nemotron.socket(CAPTIONS) as socket:
        exchange(socket)
        socket.send(silence(5))
        socket.send(json.dumps({"action": "stop"}))
        assert list(socket) == []


def test_bad_caption_settings_are_reported_and_close_the_socket(nemotron):
    with nemotron.socket(CAPTIONS) as socket:
        assert "sample_rate" in exchange(socket, sample_rate=0)["error"]
        with pytest.raises(ConnectionClosedError, match="1008"):
            socket.recv(timeout=60)


def test_a_committed_utterance_is_transcribed(whisper):
    with whisper.socket("/v1/realtime?model=x", additional_headers={MODEL_HEADER: "my%20alias"}) as socket:
        assert json.loads(socket.recv())["session"]["model"] == "my alias"
        append(socket, clip_pcm(24_000))
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        events = until_idle(socket)
    assert kinds(events) == ["added", "committed", "delta", "completed"]
    completed = ConversationItemInputAudioTranscriptionCompletedEvent.model_validate(events[-1])
    assert (completed.item_id, words(completed.transcript)) == (events[0]["item"]["id"], CLIP_WORDS)


def test_server_vad_finds_each_utterance(whisper):
    with whisper.socket("/v1/realtime") as socket:
        socket.recv()
        updated = update(socket, format={"type": "audio/pcm", "rate": 16_000}, turn_detection={"type": "server_vad"})
        assert updated["session"]["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 500
        append(socket, (silence(2) + clip_pcm()) * 2 + silence(1))
        first, second = until_idle(socket), until_idle(socket)
    assert (
        kinds(first)
        == kinds(second)
        == ["added", "speech_started", "speech_stopped", "committed", "delta", "completed"]
    )
    assert words(first[-1]["transcript"]) == words(second[-1]["transcript"]) == CLIP_WORDS
    assert 1500 < first[1]["audio_start_ms"] < 2400 < 5000 < first[2]["audio_end_ms"] < second[1]["audio_start_ms"]
    assert second[3]["previous_item_id"] == first[3]["item_id"]


@pytest.mark.parametrize(
    ("options", "greeting"),
    [
        ({}, "session.created"),
        ({"additional_headers": {"OpenAI-Beta": "realtime=v1"}}, "transcription_session.created"),
        ({"subprotocols": ["realtime", "openai-beta.realtime-v1"]}, "transcription_session.created"),
    ],
)
def test_a_session_with_the_intent_to_transcribe_finds_utterances_without_being_told_to(nemotron, options, greeting):
    with nemotron.socket("/v1/realtime?intent=transcription", **options) as socket:
        assert json.loads(socket.recv())["type"] == greeting
        hints = {"model": "gpt-4o-transcribe", "prompt": "", "language": ""}
        assert update(socket, transcription=hints, noise_reduction={"type": "near_field"})["type"] == "session.updated"
        append(socket, clip_pcm(24_000) + silence(1, 24_000))
        assert until_idle(socket)[-1]["transcript"].startswith("hello")


def test_a_session_cannot_switch_to_another_model(whisper):
    with whisper.socket("/v1/realtime") as socket:
        socket.recv()
        assert update(socket, transcription={"model": "other/model"})["error"]["code"] == "model_not_switchable"
        for name in ("whisper", "openai/whisper-tiny", "gpt-4o-transcribe"):
            assert update(socket, transcription={"model": name})["session"]["model"] == "whisper"


def test_the_beta_form_of_the_settings_is_understood(whisper):
    session = {"input_audio_format": "pcm16", "input_audio_transcription": {"language": "German"}}
    with whisper.socket("/v1/realtime") as socket:
        socket.recv()
        updated = exchange(socket, type="transcription_session.update", session=session)
    assert updated["type"] == "transcription_session.updated"
    assert updated["session"]["audio"]["input"]["transcription"]["language"] == "de"


def test_a_live_model_sends_text_before_the_commit(nemotron):
    with nemotron.socket("/v1/realtime") as socket:
        socket.recv()
        append(socket, clip_pcm(24_000))
        early = receive_until(socket, lambda message: "delta" in message)
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        events = early[1:] + receive_until(socket, lambda message: message == SOCKET_IDLE)[:-1]
    assert events[-1]["transcript"] == "".join(event.get("delta", "") for event in events)
    assert len(events[-1]["transcript"].split()) == pytest.approx(len(clip_pcm()) / 32_000 / 0.08, abs=3)


def test_an_utterance_that_the_model_fails_is_reported_and_released(nemotron):
    with nemotron.socket("/v1/realtime?language=xx") as socket:
        socket.recv()
        append(socket, silence(0.5))
        assert kinds(until_idle(socket)) == ["added", "failed"]
        assert exchange(socket, type="input_audio_buffer.commit")["type"] == "input_audio_buffer.committed"


@pytest.mark.parametrize("off", [None, False, ""], ids=repr)
def test_speech_detection_can_be_switched_off_again(nemotron, off):
    with nemotron.socket("/v1/realtime") as socket:
        socket.recv()
        update(socket, turn_detection={"type": "server_vad"})
        assert update(socket, turn_detection=off)["session"]["audio"]["input"]["turn_detection"] is None


def test_uncommitted_audio_is_limited_and_can_be_cleared(nemotron):
    with nemotron.socket("/v1/realtime") as socket:
        socket.recv()
        audio = base64.b64encode(silence(61, 24_000)).decode()
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        socket.send(json.dumps({"type": "input_audio_buffer.clear"}))
        _, refusal, cleared = until_idle(socket)
    assert (refusal["error"]["code"], cleared["type"]) == ("audio_too_long", "input_audio_buffer.cleared")


@pytest.mark.parametrize(
    "message",
    [
        "not json",
        b"\x00\x01",
        '{"type": "response.create"}',
        '{"type": "input_audio_buffer.append", "audio": "é"}',
        '{"type": "session.update", "session": []}',
        '{"type": "session.update", "session": {"turn_detection": {"type": "semantic_vad"}}}',
        '{"type": "session.update", "session": {"input_audio_format": "g711_ulaw"}}',
    ],
)
def test_a_bad_event_gets_an_error_and_the_session_goes_on(nemotron, message):
    with nemotron.socket("/v1/realtime") as socket:
        socket.recv()
        socket.send(message)
        assert json.loads(socket.recv(timeout=60))["error"]["type"] == "invalid_request_error"
        assert update(socket)["type"] == "session.updated"
