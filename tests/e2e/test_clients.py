"""Every kind of built-in worker through one router, with the official clients. tests/workers goes into each field."""

import base64
import io
import json

import anthropic
import av
import numpy as np
import openai
import pytest

from tests.support import main_job
from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.models import MINILM, RERANKER, snapshot
from tests.support.router import Router, is_running, wait_for
from tests.workers.chat import scripted
from tests.workers.chat.clients import user
from tests.workers.vlm.samples import data_url, png, smolvlm

pytestmark = pytest.mark.slow

KEY = "a-key"
LAST_WORD = CLIP_WORDS.split()[-1]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    models = main_job.models(folder)
    models["whisper"]["aliases"] = {"whisper-1": None, "like-mlx-audio": {"response_format": "ndjson"}}
    models["voice"]["aliases"] = {"tts-1": {"voice": "alloy"}, "hasty": {"speed": 2, "response_format": "wav"}}
    script = str(scripted.build(tmp_path_factory.mktemp("scripted")))
    models |= {
        "tools": {"model": script, "kind": "chat"},
        "text-as-vlm": {"model": script, "kind": "vlm"},
        "eyes": {"model": str(smolvlm(tmp_path_factory.mktemp("smolvlm"))), "options": {"temp": 0}},
        "embed": {"model": str(snapshot(MINILM))},
        "rerank": {"model": str(snapshot(RERANKER))},
    }
    with Router(folder) as router:
        yield router.start(key=KEY, api_keys=[KEY], max_resident_models=2, prefetch="off", models=models)


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def seconds_of(audio):
    with av.open(io.BytesIO(audio)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


def test_a_transcription_has_words_and_streams_as_events(client):
    fields = {"model": "whisper-1", "file": CLIP, "language": "en"}
    full = client.audio.transcriptions.create(
        **fields, response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert LAST_WORD in full.words[-1].word
    assert full.duration == pytest.approx(seconds_of(CLIP.read_bytes()), abs=0.1)
    events = list(client.audio.transcriptions.create(**fields, stream=True))
    assert [events[0].type, events[-1].type] == ["transcript.text.delta", "transcript.text.done"]
    assert LAST_WORD in events[-1].text


def test_an_aliass_defaults_restore_ndjson_unless_the_request_says_otherwise(served, client):
    answer = served.client.post(
        "/v1/audio/transcriptions", files={"file": CLIP.read_bytes(), "model": (None, "like-mlx-audio")}
    )
    assert answer.headers["Content-Type"].startswith("application/x-ndjson")
    assert LAST_WORD in json.loads(answer.text.splitlines()[-1])["text"]
    assert " --> " in client.audio.translations.create(model="like-mlx-audio", file=CLIP, response_format="srt")


def test_many_voices_share_one_worker(served, client):
    pcm = client.audio.speech.create(model="tts-1", voice="nova", input="Hello.", response_format="pcm").content
    pid = served.model("voice")["pid"]
    hasty = client.audio.speech.create(model="hasty", voice="alloy", input="Hello.").content
    assert len(pcm) / 2 / 24_000 == pytest.approx(main_job.SOPRANO_SECONDS, abs=0.01)
    assert hasty.startswith(b"RIFF")
    assert seconds_of(hasty) == pytest.approx(main_job.SOPRANO_SECONDS / 2, rel=0.25)
    assert is_running(pid)


def test_a_registry_allows_no_local_file_and_no_url_unless_it_says_so(served):
    for reference in (str(CLIP), f"{served.url}/health"):
        answer = served.client.post("/v1/audio/speech", json={"model": "voice", "input": "Hi", "ref_audio": reference})
        assert answer.status_code == 403


def test_a_streamed_chat_calls_tools_and_answers_with_the_name_that_was_sent(client):
    with client.chat.completions.stream(model="TOOLS", messages=user("[call]"), tools=scripted.TOOLS) as stream:
        answer = stream.get_final_completion()
    cities = [json.loads(call.function.arguments)["city"] for call in answer.choices[0].message.tool_calls]
    assert (answer.model, cities) == ("TOOLS", ["Paris", "Rome"])


def test_the_wrong_kind_of_model_says_what_to_set_and_loads_nothing(served, client):
    with pytest.raises(openai.BadRequestError, match="kind: tts"):
        client.audio.speech.create(model="embed", input="Hi", voice="alloy")
    assert served.model("embed")["state"] == "unloaded"


def test_a_text_model_run_as_vlm_serves_responses_and_messages(served, client):
    assert client.responses.create(model="text-as-vlm", input="[hello]").output_text == scripted.HELLO
    with (
        anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0) as claude,
        claude.beta.messages.stream(model="text-as-vlm", max_tokens=20, messages=user("[hello]")) as stream,
    ):
        message = stream.get_final_message()
    assert (message.model, message.content[0].text) == ("text-as-vlm", scripted.HELLO)


def test_the_metrics_count_the_tokens_that_clients_are_told_of(served, client):
    def counts():
        return [served.metric(f"{name}_tokens_total", model="chat") for name in ("prompt", "cached", "generated")]

    served.unload("chat")
    before = counts()
    usages = [
        client.chat.completions.create(model="chat", messages=user("Count."), max_tokens=4).usage for _ in range(2)
    ]
    told = np.sum([[u.prompt_tokens, u.prompt_tokens_details.cached_tokens, u.completion_tokens] for u in usages], 0)
    assert all(told > 0)
    wait_for(lambda: counts() == list(before + told))
    assert served.metric("tokens_per_second", model="chat") > 0
    assert served.metric("generation_seconds_total", model="chat") > 0


def test_saved_prompts_are_counted_and_can_be_deleted(served, client):
    def cached_tokens():
        messages = user("Many words, so that the prompt is worth saving. " * 15)
        usage = client.chat.completions.create(model="chat", messages=messages, max_tokens=2).usage
        assert served.unload("chat").status_code == 204
        return usage.prompt_tokens_details.cached_tokens

    served.client.delete("/api/prompts").raise_for_status()
    hits = served.metric("prompt_store_hits_total")
    assert cached_tokens() == 0 < cached_tokens()
    assert served.metric("prompt_store_hits_total") == hits + 1 and served.metric("prompt_store_saves_total") > 0
    size_bytes = wait_for(lambda: served.metric("prompt_store_bytes"))
    assert served.client.delete("/api/prompts?model=embed").json()["entries"] == 0
    assert served.client.delete("/api/prompts?model=chat").json()["bytes"] == size_bytes
    assert served.metric("prompt_store_bytes") == 0 == cached_tokens()


def test_a_vision_model_is_detected_and_sees_an_image(client):
    image = {"type": "image_url", "image_url": {"url": data_url(png("red"))}}
    messages = user([image, {"type": "text", "text": "What color?"}])
    answer = client.chat.completions.create(model="eyes", messages=messages, max_tokens=12)
    assert "red" in answer.choices[0].message.content.lower()


def test_embeddings_are_the_same_in_floats_and_in_base64(client):
    floats, packed = (
        client.embeddings.create(model="embed", input="a cat", encoding_format=form).data[0].embedding
        for form in ("float", "base64")
    )
    assert len(floats) == 384
    assert np.frombuffer(base64.b64decode(packed), "<f4") == pytest.approx(floats, abs=1e-6)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_a_reranker_is_detected_and_puts_the_answer_first(served, path):
    documents = ["Bananas are yellow.", "Paris is the capital of France."]
    body = {"model": "rerank", "query": "What is the capital of France?", "documents": documents}
    assert served.client.post(path, json=body).json()["results"][0]["index"] == 1
