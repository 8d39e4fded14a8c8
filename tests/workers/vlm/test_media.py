"""Images, audio and video in requests, and what those may name."""

import base64
import json
import os
from pathlib import Path

import pytest

from tests.workers.chat.clients import NAME, connect, error_of, user
from tests.workers.text.planning import calling, result, talk
from tests.workers.vlm.samples import data_url, mp4, png, smolvlm, tiny_smolvlm

pytestmark = pytest.mark.slow

CLIP = Path(__file__).parents[2] / "data/clip.wav"
ONE_TOKEN = {"max_tokens": 1, "temp": 0}


def in_chat(part, **fields):
    return "/v1/chat/completions", {"messages": user([part, {"type": "text", "text": "What is it?"}]), **fields}


def input_image(source):
    return {"type": "input_image", "image_url": source}


IMAGE_FORMS = {
    "image_url": lambda source: in_chat({"type": "image_url", "image_url": {"url": source}}),
    "bare image_url": lambda source: in_chat({"type": "image_url", "image_url": source}),
    "streamed": lambda source: in_chat(input_image(source), stream=True),
    "tokenize": lambda source: ("/tokenize", {"messages": user([input_image(source)])}),
}
VIDEO_FORMS = {
    "video": lambda source: in_chat({"type": "video", "video": source}),
    "video_url": lambda source: in_chat({"type": "video_url", "video_url": {"url": source}}),
    "input_video": lambda source: in_chat({"type": "input_video", "video_url": "unused", "video": source}),
}
AUDIO_FORMS = {
    "audio": lambda source: in_chat({"type": "input_audio", "input_audio": {"data": source, "format": "wav"}})
}
FORMS = IMAGE_FORMS | VIDEO_FORMS | AUDIO_FORMS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def api(model, site):
    with connect("vlm", model, allow_paths=[str(site.allowed)], options=ONE_TOKEN) as clients:
        yield clients


def send(api, form, source):
    path, body = FORMS[form](str(source))
    return api.post(path, **body)


def impression(api, source):
    """A number that depends on what the model saw."""
    answer = api.chat([input_image(str(source))], logprobs=True).json()
    return answer["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_a_real_model_sees_the_colour_of_an_image(tmp_path):
    content = [
        {"type": "image_url", "image_url": {"url": data_url(png("red"))}},
        {"type": "text", "text": "What color?"},
    ]
    with connect("vlm", smolvlm(tmp_path), float32=True, options={"temp": 0}) as api:
        answer = api.openai.chat.completions.create(model=NAME, messages=user(content), max_tokens=12)
    assert "red" in answer.choices[0].message.content.lower()


def test_the_same_image_is_seen_from_data_a_path_and_a_file_url(api, site):
    red = site.allowed / "red.png"
    seen = [impression(api, source) for source in (data_url(png("red")), red, red.as_uri(), data_url(png("blue")))]
    assert seen[0] == seen[1] == seen[2] != seen[3]


@pytest.mark.parametrize("form", IMAGE_FORMS | VIDEO_FORMS)
def test_every_form_reads_an_allowed_file(api, site, form):
    response = send(api, form, site.allowed / ("red.mp4" if form in VIDEO_FORMS else "red.png"))
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("form", FORMS)
def test_no_form_reads_outside_the_allowed_paths(api, site, form):
    secret = site.private / "red.png"
    climbing = f"{site.allowed}/../{site.private.name}/red.png"
    for source in (secret, secret.as_uri(), climbing, site.allowed / "link.png", site.private / "absent.png"):
        assert "allow_paths" in error_of(send(api, form, source), 403)["message"]


@pytest.mark.parametrize("form", FORMS)
def test_no_form_fetches_a_url_unless_allowed(api, site, form):
    site.visits.clear()
    for url in (f"{site.url}/red.png", f"{site.url.upper()}/red.png"):
        assert "allow_remote_media" in error_of(send(api, form, url), 403)["message"]
    error_of(send(api, form, f"concat:{site.url}/red.mp4"), 403)
    assert site.visits == []


@pytest.mark.parametrize("form", ["image_url", "video", "audio"])
def test_a_playlist_posing_as_media_is_not_followed(api, site, form):
    site.visits.clear()
    playlists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{site.url}/red.mp4\n#EXT-X-ENDLIST\n",
        "list.mp4": "ffconcat version 1.0\nfile red.mp4\n",
    }
    for name, text in playlists.items():
        (site.allowed / name).write_text(text)
        for source in (site.allowed / name, data_url(text.encode(), "audio/wav")):
            assert "be decoded" in error_of(send(api, form, source), 400)["message"]
    assert site.visits == []


def test_urls_are_fetched_once_allowed(model, site, api):
    with connect("vlm", model, allow_paths=[], allow_remote_media=True, options=ONE_TOKEN) as open_api:
        assert impression(open_api, f"{site.url}/red.png") == impression(api, data_url(png("red")))
        assert send(open_api, "video", f"{site.url}/red.mp4").status_code == 200
        assert "404" in error_of(send(open_api, "image_url", f"{site.url}/absent.png"), 400)["message"]


def test_a_video_may_be_sent_as_data_and_leaves_no_file_behind(api):
    assert send(api, "video_url", data_url(mp4("red"), "video/mp4")).status_code == 200
    assert [file for file in Path(api.worker.folder).rglob("*") if file.is_file()] == []


def test_unusable_media_gets_a_quick_refusal(api, site):
    os.mkfifo(site.allowed / "pipe.png")
    for source in (site.allowed / "pipe.png", site.allowed, "data:image/png;base64,A", data_url(png("red")[:60]), ""):
        error_of(send(api, "image_url", source), 400)
    error_of(send(api, "video", data_url(mp4("red")[:60])), 400)
    assert "pixels" in error_of(send(api, "image_url", data_url(png(0, (9000, 9000), "1"))), 413)["message"]


def test_media_that_the_model_would_not_get_is_refused(api):
    assert "audio" in error_of(send(api, "audio", base64.b64encode(CLIP.read_bytes()).decode()), 400)["message"]


def test_past_media_that_the_model_cannot_get_become_notes_and_a_new_image_is_still_seen(api, site):
    def score(*past):
        messages = [*past, {"role": "assistant", "content": "I see."}, *user([input_image(data_url(png("red")))])]
        answer = api.post("/v1/chat/completions", messages=messages, logprobs=True).raise_for_status().json()
        return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["content"][0]["logprob"]

    clip = {"type": "input_audio", "input_audio": {"data": base64.b64encode(CLIP.read_bytes()).decode()}}
    for role, part, note in [
        ("system", input_image(data_url(png("red"))), "The image was left out: you can't read it here."),
        ("user", clip, "The audio was left out: you can't read it here."),
        ("user", input_image(data_url(png("red")[:60])), "The image was left out: it could not be read."),
        ("user", input_image(str(site.private / "red.png")), "The image was left out: it could not be read."),
    ]:
        expected = score({"role": role, "content": f"[{note}]"})
        assert score({"role": role, "content": [part]}) == pytest.approx(expected, abs=1e-3)


def test_an_image_in_a_tools_result_is_seen(api):
    def score(colour):
        messages = talk("user:Look.", calling("c"), result("c", [input_image(data_url(png(colour)))]))
        answer = api.post("/v1/chat/completions", messages=messages, logprobs=True).raise_for_status().json()
        return answer["choices"][0]["logprobs"]["content"][0]["logprob"]

    assert score("red") != pytest.approx(score("blue"), abs=1e-5)


def test_a_bad_image_fails_only_its_own_request(api, threads):
    sources = [data_url(png("red")), data_url(png("red")[:60]), data_url(png("blue"))] * 3
    statuses = [response.status_code for response in threads.map(lambda each: send(api, "image_url", each), sources)]
    assert statuses == [200, 400, 200] * 3


def test_an_image_and_a_schema_go_together_for_several_choices(api):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["red", "blue"]}}}
    answer = api.chat([input_image(data_url(png("red")))], response_format=wanted, max_tokens=9, n=2).json()
    assert [json.loads(choice["message"]["content"]) in ("red", "blue") for choice in answer["choices"]] == [True] * 2


def test_a_processor_that_mlx_vlm_trusts_by_itself_runs_none_of_the_models_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    tiny_smolvlm(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}})
    )
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom transformers import GPT2Tokenizer as Own"
    )
    with connect("vlm", tmp_path, options=ONE_TOKEN) as api:
        assert send(api, "image_url", data_url(png("red"))).status_code == 200
    assert not (tmp_path / "ran").exists()
    with connect("vlm", tmp_path, trust_remote_code=True):
        assert (tmp_path / "ran").exists()
