"""The page shows one key only what it may see, loses nothing that was typed, and says only what is still true."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.operations.pages import button, give_key, row, visit
from tests.support.audio import CLIP
from tests.support.hub import Hub, fake_model
from tests.support.router import CHAT, cluster, wait_for

pytestmark = pytest.mark.slow

KEYS = {"admin_keys": [{"key": "secret-admin", "name": "boss"}]}
KEYS["api_keys"] = [{"key": "secret-narrow", "name": "guest", "models": ["open"]}, "secret-plain"]
NARROW = {"Authorization": "Bearer secret-narrow"}


def events(*deltas, **last):
    chunks = [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [], **last}]
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def say(page, model, text):
    page.get_by_label("Model to try").select_option(model)
    page.get_by_label("Your text").fill(text)
    page.keyboard.press("Enter")


def answers(page):
    return page.locator(".said[data-who=model]")


def test_nothing_that_one_key_was_shown_is_left_for_the_next(page, router):
    models = {name: router.standin(name, memory="100MB") for name in ("open", "private")}
    visit(page, router, models=models, max_resident_models=1, key="secret-admin", **KEYS)
    page.route("**/chat/completions", lambda route: route.fulfill(body=events({"content": "An answer"})))
    assert [router.ask(name).status_code for name in models] == [200, 200]
    give_key(page, "secret-admin")
    expect(page.locator("#happenings")).to_contain_text("for private")
    say(page, "open", "A question")
    expect(answers(page)).to_contain_text("An answer")
    button(page, "Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert not re.search("private|A question|An answer", page.content())
    give_key(page, "secret-narrow")
    expect(page.locator("#happenings")).to_contain_text("for another model")
    assert not re.search("private|A question|boss", page.content())


def test_a_key_that_a_reload_limits_loses_what_it_was_shown(page, router):
    models = {name: router.standin(name) for name in ("open", "private")}
    visit(page, router, models=models, api_keys=["secret-one"], key="secret-one")
    give_key(page, "secret-one")
    router.ask("private")
    expect(page.locator("#happenings")).to_contain_text("loaded private")
    router.write(models=models, api_keys=[{"key": "secret-one", "models": ["open"]}])
    for place in ("#happenings", "#lanes", "#legend", "#models", "#log-model", "#try-model"):
        expect(page.locator(place)).not_to_contain_text("private")


def test_recent_requests_show_time_and_reuse_and_a_limited_key_sees_its_own_and_sums_that_add_up(page, router):
    models = {"open": router.standin("open", "--start-seconds", 0.5, memory="100MB", aliases=["nick"])}
    models["private"] = router.standin("private", memory="300MB")
    visit(page, router, models=models, memory_budget="1GB", key="secret-admin", spare_workers=0, **KEYS)
    usage = {"prompt_tokens": 200, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 150}}
    router.client.post(CHAT, json={"model": "nick", "usage": usage}, headers=NARROW | {"X-Request-Id": "mine"})
    router.ask("private"), router.ask("open", status=418)
    give_key(page, "secret-admin")
    expect(page.locator("#requests .outcome")).to_have_text(["418", "200", "200"])
    button(page, "Forget key").click()
    give_key(page, "secret-narrow")
    told = r"nick \(open\).*key guest.*load 0\.\d+ s.*200 tokens of prompt, 75% reused · 7 generated · id mine"
    expect(page.locator("#requests li")).to_have_text([re.compile(told)])
    expect(page.locator("#legend li")).to_have_text(["open100 MB", "other models300 MB", "free600 MB"])


def test_a_whisper_that_is_not_downloaded_takes_audio_and_the_wait_says_why(page, router):
    with Hub(router.folder / "huggingface") as hub:
        hub.publish("some/model", fake_model(large=True))
        hub.hold()
        models = {"ears": {"model": "some/whisper-small-mlx"}, "a": {"model": "some/model"}}
        visit(page, router, models=models, spare_workers=0, env=hub.env)
        page.get_by_label("Model to try").select_option("ears")
        expect(page.get_by_label("A recording")).to_be_visible()
        page.get_by_label("What to do with it").select_option("speak")
        expect(button(page, "Speak")).to_be_visible()
        say(page, "a", "Hello")
        expect(answers(page)).to_contain_text("Downloading: 10 MB of 13 MB")


def test_conversations_failed_questions_and_recordings_are_kept(page, router):
    models = {"a": router.standin("a", aliases=["nick"]), "ears": router.standin("ears", kind="stt")}
    visit(page, router, models=models)
    asked, replies = (
        [],
        iter([{"status": 500, "body": "the fan has stopped"}, *[{"body": events({"content": "Yes"})}] * 2]),
    )
    page.route(
        "**/chat/completions",
        lambda route: (asked.append(route.request.post_data_json), route.fulfill(**next(replies))),
    )
    say(page, "nick", "One")
    expect(answers(page)).to_contain_text("the fan has stopped")
    say(page, "nick", "Two")
    expect(answers(page).last).to_contain_text("Yes")

    heard = iter([{"status": 422, "json": {"detail": "no such codec"}}, {"json": {"text": "heard"}}])
    page.route("**/transcriptions", lambda route: route.fulfill(**next(heard)))
    page.get_by_label("Model to try").select_option("ears")
    page.get_by_label("A recording").set_input_files(CLIP)
    button(page, "Transcribe").click()
    expect(answers(page)).to_contain_text("no such codec")
    button(page, "Try again").click()
    expect(answers(page)).to_contain_text("heard")

    say(page, "nick", "Three")
    expect(page.locator(".said .text")).to_have_text(["One", "", "Two", "Yes", "Three", "Yes"])
    assert asked[-1]["model"] == "nick"
    assert [message["content"] for message in asked[-1]["messages"]] == ["One", "Two", "Yes", "Three"]


# Each piece comes in a task of its own, as from a network. The counts are of layouts forced and of changes made.
TRICKLE = """(body) => {
  window.counts = { reads: 0, changes: 0, frames: 0 };
  const height = Object.getOwnPropertyDescriptor(Element.prototype, "scrollHeight").get;
  const pane = document.querySelector("#conversation");
  Object.defineProperty(pane, "scrollHeight", { get() { counts.reads++; return height.call(this); } });
  new MutationObserver((list) => (counts.changes += list.length)).observe(pane, { childList: true, subtree: true });
  const tick = () => { counts.frames++; requestAnimationFrame(tick); };
  tick();
  const real = fetch, left = body.split(/(?<=\\n\\n)/).reverse(), channel = new MessageChannel();
  const pull = async (stream) => {
    await new Promise((resolve) => { channel.port1.onmessage = resolve; channel.port2.postMessage(0); });
    left.length ? stream.enqueue(new TextEncoder().encode(left.pop())) : stream.close();
  };
  window.fetch = (url, ...rest) =>
    url.includes("chat") ? new Response(new ReadableStream({ pull })) : real(url, ...rest);
}"""


def test_a_long_answer_is_drawn_once_a_frame_with_its_reasoning_and_stop_stays_in_view(page, router):
    page.set_viewport_size({"width": 800, "height": 400})
    visit(page, router, models={"a": router.standin("a")})
    page.get_by_label("Model to try").select_option("a")
    page.evaluate(TRICKLE, events({"reasoning": "Hmm"}, *[{"content": "word "}] * 4000))
    say(page, "a", "Go on")
    expect(answers(page).locator(".text")).to_have_text("word " * 4000)
    expect(answers(page).locator(".reasoning")).to_have_text("Hmm")
    counts = page.evaluate("counts")
    assert counts["changes"] <= 3 * counts["frames"] + 20 and counts["reads"] <= 4 * counts["frames"] + 20
    expect(page.locator("#try-send")).to_be_in_viewport()
    expect(answers(page)).not_to_contain_text("tokens a second")


def test_the_rate_comes_from_usage_and_audio_that_cannot_be_played_is_a_failure(page, router):
    visit(page, router, models={"a": router.standin("a"), "voice": router.standin("voice", kind="tts")})
    body = events({"content": "One piece"}, usage={"completion_tokens": 10**6})
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    say(page, "a", "Hello")
    expect(answers(page)).to_contain_text(re.compile(r" \d{5,}\.\d tokens a second"))
    say(page, "voice", "Hello")
    expect(answers(page).locator(".problem")).to_contain_text("no audio that this browser can play")


def test_the_queue_and_the_trial_say_why_low_work_is_held(page, router, threads):
    models = {"a": router.standin("a"), "b": router.standin("b", priority="low")}
    visit(page, router, models=models, max_resident_models=1)
    router.ask("a")
    say(page, "b", "Hello")
    for place in (page.locator("#queue"), answers(page)):
        expect(place).to_contain_text(re.compile(r"'a' is kept [\d.]+ s more for the work of a higher priority"))


def test_the_force_dialog_and_a_silent_router_are_told_of_only_while_true(page, router):
    visit(page, router, models={"a": router.standin("a")})
    with router.stream("a", chunks=2, hang_after=1):
        with router.stream("a", chunks=2, hang_after=1):
            router.unload("a", wait=False)
            button(page, "Force unload a").click()
            expect(page.locator("#force-text")).to_contain_text("cuts 2 running requests")
        expect(page.locator("#force-text")).to_contain_text("cuts 1 running request.")
    expect(page.locator("#force")).to_be_hidden()
    page.route("**/v1/models?*", lambda route: route.abort())
    button(page, "Load a").click()
    expect(row(page, "a")).to_contain_text("did not answer")
    expect(row(page, "a")).not_to_contain_text("did not answer")


def test_a_registrys_mistake_is_named_without_its_secret_and_only_to_an_admin(page, router):
    visit(page, router, models={"open": router.standin("open")}, **KEYS)
    whole = router.registry_path.read_text()
    give_key(page, "secret-admin")
    router.registry_path.write_text(whole.replace("command:", "comand:"))
    expect(page.locator("#banners")).to_contain_text("comand: unknown key. Did you mean 'command'?")
    expect(page.locator("#banners")).not_to_contain_text("PORT")
    router.registry_path.write_text(
        whole.replace("models:\n  open", "models:\n  far: {url: 'http://x', api_key:hush}\n  open")
    )
    expect(page.locator("#banners")).to_contain_text("with a space after the colon")
    assert "hush" not in page.content() + router.log
    button(page, "Forget key").click()
    give_key(page, "secret-plain")
    expect(page.locator("#banners")).to_contain_text("An admin can see why")
    assert "registry.yaml" not in page.content()


def test_with_sixty_models_each_colour_is_one_models_and_the_table_leaves_room(page, router):
    script = "import http.server as h, sys; h.test(h.SimpleHTTPRequestHandler, port=int(sys.argv[1]), bind='127.0.0.1')"
    entry = {"command": ["python3", "-c", script, "${PORT}"], "health_path": "/"}
    models = {f"m{n}": entry | {"memory": f"{50 + n}MB", "preload": n % 5 == 0} for n in range(60)}
    visit(page, router, models=models, memory_budget="2GB", spare_workers=0)
    expect(page.locator("#legend .name").nth(8)).to_have_text("4 other models")
    colours = page.locator("#legend .swatch").evaluate_all(
        "(all) => all.map((e) => getComputedStyle(e).backgroundColor)"
    )
    assert len(set(colours)) == len(colours) == 10
    assert page.locator(".rows").bounding_box()["height"] < page.viewport_size["height"] * 0.75
    button(page, "Load m59").click()
    expect(row(page, "m59")).to_contain_text("ready")


def test_behind_a_front_it_shows_each_machine_and_where_models_and_requests_are(page, program, tmp_path):
    program("haproxy")
    with cluster(
        tmp_path, *[lambda router, name=name: {"models": {name: router.standin(name)}} for name in "ab"]
    ) as front:
        first, second = front.routers
        page.goto(f"{front.url}/ui")
        button(page, "Load b").click()
        expect(row(page, "b")).to_contain_text(re.compile(f"on {second.name}.*ready", re.DOTALL))
        request_id = front.ask("b").headers["X-Request-Id"]
        expect(page.locator("#requests li")).to_contain_text(re.compile(f"on {second.name}.*id {request_id}"))
        refused_id = front.ask("absent").json()["error"]["request_id"]
        wait_for(lambda: f"request {refused_id} status=404 code=model_not_found" in front.log)
        first.stop()
        expect(page.locator("#machines .pill")).to_have_text(["down", "up"])
