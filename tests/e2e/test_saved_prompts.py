"""An eviction costs a load, and not the conversation: the cached tokens and the text are those without one."""

import json
import os

import pytest

from tests.dialects.protocols import Messages, Ollama, Responses
from tests.support.models import SMOLLM
from tests.support.router import CHAT, files_under, wait_for
from tests.workers.engine import tiny
from tests.workers.vlm.samples import data_url, png, tiny_smolvlm

pytestmark = pytest.mark.slow

STORY = "The keeper of the lighthouse counted the ships that passed, and wrote each name in a green book. " * 3


class Chat:
    name, path = "chat", CHAT

    def cached_tokens(self, raw):
        return raw["usage"]["prompt_tokens_details"]["cached_tokens"]


def say(router, messages, protocol=None):
    """The greedy answer, and how many tokens were cached."""
    protocol = protocol or Chat()
    fields = {
        "responses": {"input": messages, "max_output_tokens": 6, "temperature": 0},
        "ollama": {"messages": messages, "stream": False, "options": {"num_predict": 6, "temperature": 0}},
    }.get(protocol.name, {"messages": messages, "max_tokens": 6, "temperature": 0})
    raw = router.client.post(protocol.path, json={"model": "model", **fields}).raise_for_status().json()
    text = raw["choices"][0]["message"]["content"] if protocol.name == "chat" else protocol.whole(raw).text
    return text, protocol.cached_tokens(raw)


def opened(router, content, protocol=None):
    """Takes a conversation's first turn, and returns the messages of its second."""
    first = [{"role": "user", "content": content}]
    answer, _ = say(router, first, protocol)
    return [*first, {"role": "assistant", "content": answer}, {"role": "user", "content": "And then?"}]


def start(router, folder, **entry):
    models = {"model": {"model": str(folder), **entry}, "other": router.standin("other")}
    router.start(max_resident_models=1, prefetch="off", prompt_store_dir=str(router.folder / "prompts"), models=models)


def evict(router):
    router.ask("other").raise_for_status()
    assert router.model("model")["pid"] is None


def stored(router, pattern="*.prompt"):
    return files_under(router.folder / "prompts", pattern)


def without_and_with_an_eviction(router, openings):
    """For each protocol's conversation, the second turn on the worker that took the first, and on its successor."""
    stayed = [say(router, opened(router, content, protocol), protocol) for protocol, content in openings]
    router.client.delete("/api/prompts").raise_for_status()
    seconds = [opened(router, content, protocol) for protocol, content in openings]
    evict(router)
    return stayed, [say(router, second, protocol) for second, (protocol, _) in zip(seconds, openings, strict=True)]


@pytest.mark.parametrize(("kind", "protocols"), [("chat", [Chat, Responses, Messages, Ollama]), ("vlm", [Chat])])
def test_a_real_model_goes_on_after_an_eviction_in_every_dialect(router, kind, protocols):
    start(router, SMOLLM, kind=kind)
    stayed, swapped = without_and_with_an_eviction(router, [(each(), f"{each.name}: {STORY}") for each in protocols])
    assert swapped == stayed
    assert all(text and cached > 90 for text, cached in swapped)
    assert f"saved {len(protocols)} prompt" in router.log
    wait_for(lambda: router.metric("prompt_store_hits_total") == len(protocols))
    assert router.metric("prompt_store_saves_total") >= len(protocols)


@pytest.mark.parametrize("shape", ["sliding", "recurrent"])
def test_a_cache_that_cannot_be_cut_back_is_saved_where_the_next_turn_needs_it(router, tmp_path, shape):
    start(router, tiny.build(tmp_path / "tiny", shape))
    stayed, swapped = without_and_with_an_eviction(router, [(Chat(), STORY)])
    assert swapped == stayed
    assert swapped[0][1] > len(STORY)


def test_a_conversation_about_an_image_goes_on_and_one_about_another_image_starts_afresh(router, tmp_path):
    def about(color):
        return [{"type": "image_url", "image_url": {"url": data_url(png(color))}}, {"type": "text", "text": STORY}]

    (tmp_path / "tiny").mkdir()
    start(router, tiny_smolvlm(tmp_path / "tiny"))
    blue, _ = say(router, [{"role": "user", "content": about("blue")}])
    stayed, swapped = without_and_with_an_eviction(router, [(Chat(), about("red"))])
    assert swapped == stayed
    assert swapped[0][1] > 60
    evict(router)
    text, cached = say(router, [{"role": "user", "content": about("blue")}])
    assert (text, cached < 10) == (blue, True)


def test_a_cut_file_and_changed_weights_are_each_a_miss_with_the_right_answer(router, tmp_path):
    folder, messages = tiny.build(tmp_path / "tiny"), [{"role": "user", "content": STORY}]
    start(router, folder)
    first = say(router, messages)
    evict(router)
    for file in stored(router):
        os.truncate(file, file.stat().st_size // 2)
    assert say(router, messages) == first == (first[0], 0)
    wait_for(lambda: "it is cut short" in router.log)

    evict(router)
    assert stored(router)
    tiny.build(folder, seed=1)
    changed = say(router, messages)
    wait_for(lambda: "made with other model files" in router.log)
    router.client.delete("/api/prompts").raise_for_status()
    assert say(router, messages) == changed == (changed[0], 0)
    assert changed != first


# Has the kernel kill the worker as a file that it writes passes 8 MB.
KILLED_WHILE_WRITING = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, 8_000_000))
"""


def test_a_worker_killed_in_the_middle_of_a_save_leaves_no_entry(router, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLED_WHILE_WRITING)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    start(router, tiny.build(tmp_path / "tiny", **tiny.WIDE), env={"PYTHONPATH": path})
    messages = [{"role": "user", "content": STORY[:150]}]
    first = say(router, messages)
    evict(router)
    assert stored(router) == []
    assert "not saved" not in router.log, "the write failed, where it should have been cut off"
    assert say(router, messages) == first == (first[0], 0)


def test_a_second_image_leaves_the_first_cached_where_images_are_cut_into_tiles(router, tmp_path):
    def about(color):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(png(color))}}]}

    (tmp_path / "tiny").mkdir()
    settings = tiny_smolvlm(tmp_path / "tiny") / "preprocessor_config.json"
    tiled = {"do_image_splitting": True, "size": {"longest_edge": 256}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | tiled))
    start(router, tmp_path / "tiny")
    first = [about("red"), {"role": "assistant", "content": STORY}]
    say(router, [*first, {"role": "user", "content": "And then?"}])
    text, cached = say(router, [*first, about("blue")])
    assert cached > 90
    router.client.delete("/api/prompts").raise_for_status()
    assert say(router, [*first, about("blue")]) == (text, 0)


def test_a_key_is_never_lent_anothers_prompt(router, tmp_path):
    models = {"model": {"model": str(tiny.build(tmp_path / "tiny"))}, "other": router.standin("other")}
    router.start(key="first", max_resident_models=1, prefetch="off", api_keys=["first", "second"], models=models)

    def cached_for(key, protocol=None):
        router.client.headers["Authorization"] = f"Bearer {key}"
        return say(router, [{"role": "user", "content": STORY}], protocol)[1]

    assert cached_for("first") == 0
    assert cached_for("first", Messages()) > len(STORY)
    router.ask("other").raise_for_status()
    assert (cached_for("second", Responses()), cached_for("first") > len(STORY)) == (0, True)
