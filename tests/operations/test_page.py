import json
import re

import pytest
from playwright.sync_api import expect

from tests.operations.pages import button, give_key, row, visit
from tests.support import main_job
from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.hub import Hub, fake_model
from tests.support.router import wait_for

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>&amp;'\"#?%"
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}

# The lowest WCAG contrast of any text on the page, against all that is painted behind it.
LOWEST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
  const texts = [...document.querySelectorAll("body *")]
    .filter((each) => each.checkVisibility() && !each.children.length && each.textContent.trim());
  const ratios = texts.map((each) => luminance(behind(each)) / luminance([getComputedStyle(each).color]));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


def test_the_buttons_load_and_unload_and_the_page_says_why_a_model_went(page, router):
    models = {name: router.standin(name, memory="600MB") for name in "ab"}
    visit(page, router, models=models, memory_budget="1GB")
    button(page, "Load a").click()
    expect(row(page, "a")).to_contain_text("ready")
    expect(page.locator("#legend li")).to_have_text(["a600 MB", "free400 MB"])
    width = "(bar) => bar.firstElementChild.offsetWidth / bar.offsetWidth"
    wait_for(lambda: page.locator("#bar").evaluate(width) == pytest.approx(0.6, abs=0.01))

    button(page, "Load b").press("Enter")
    expect(row(page, "b")).to_contain_text("ready")
    expect(row(page, "a")).to_contain_text(re.compile(r"unloaded.*evicted .* ago \(budget\)"))
    expect(page.locator("#happenings li").nth(1)).to_contain_text(re.compile(r"evicted a \(budget\).* for b"))
    expect(page.locator(".lane")).to_have_text(["a", "b"])
    expect(page.locator(".stay[data-ending=evicted]")).to_have_count(1)

    expect(button(page, "Unload b")).to_be_focused()
    button(page, "Unload b").click()
    expect(row(page, "b")).to_contain_text("(manual)")
    assert router.model("b")["pid"] is None

    page.get_by_label("Filter models").fill("no such")
    expect(page.get_by_text("No model matches.")).to_be_visible()


def test_the_queue_names_what_holds_a_request_up_and_force_clears_it(page, router, threads):
    visit(page, router, models={name: router.standin(name) for name in "ab"}, max_resident_models=1, fair_wait=0)
    expect(page.get_by_text("No request is waiting.")).to_be_visible()
    with router.stream("a", chunks=2, hang_after=1):
        waiter = threads.submit(router.ask, "b", service_tier="priority")
        expect(page.locator("#queue li")).to_contain_text(
            re.compile(r"b1 request, for.*1 high.*'a' has been running POST")
        )
        queued = threads.submit(router.ask, "a")
        expect(row(page, "a").locator(".waiting")).to_have_text("1")
        button(page, "Force unload a").click()
        expect(page.locator("#force-text")).to_have_text(
            "Unload a now? That cuts 1 running request, and fails 1 waiting request."
        )
        button(page, "Keep it").click()
        assert router.model("a")["in_flight"] == 1
        button(page, "Force unload a").click()
        button(page, "Unload now").click()
        expect(page.get_by_text("No request is waiting.")).to_be_visible()
        assert (waiter.result().status_code, queued.result().status_code) == (200, 503)


def test_a_failed_load_and_a_broken_registry_are_explained(page, router):
    models = {"a": router.standin("a", "--fail-while", router.registry_path)}
    visit(page, router, models=models)
    button(page, "Load a").click()
    expect(row(page, "a")).to_contain_text(re.compile("failed.*the weights are corrupt"))
    router.write(models=models, idle_tll="1m")
    expect(page.locator("#banners")).to_contain_text("idle_ttl")
    router.write(models=models)
    expect(page.locator("#banners")).to_be_empty()
    router.write(models=models, idle_tll="1m")
    expect(page.locator("#banners")).to_contain_text("idle_ttl")
    router.stop()
    expect(page.locator("#banners")).to_be_empty()


def test_loads_outlast_the_page_hold_no_connection_and_can_be_cancelled(page, router):
    models = {name: router.standin(name, "--start-seconds", 600) for name in "abcdefg"}
    visit(page, router, models=models, max_resident_models=1)
    for name in models:
        button(page, f"Load {name}").click()
    router.wait_until("g", wished=True)
    page.reload()
    expect(row(page, "g")).to_contain_text("waiting for room")
    button(page, "Cancel loading g").click()
    router.wait_until("g", wished=False)
    button(page, "Cancel loading a").click()
    expect(row(page, "a")).to_contain_text("unloaded")
    expect(row(page, "b")).to_contain_text("loading")


def test_a_double_click_is_one_press(page, router):
    visit(page, router, models={"a": router.standin("a")})
    button(page, "Load a").dblclick(delay=150)
    expect(button(page, "Unload a")).to_be_enabled()
    assert [event["event"] for event in router.events()] == ["started"]


def test_a_model_that_can_never_fit_shows_why(page, router):
    visit(page, router, models={"a": router.standin("a", memory="2GB")}, memory_budget="1GB")
    expect(row(page, "a")).to_contain_text("needs 2.0 GB, but the budget is 1.0 GB")


def test_a_model_that_was_removed_while_busy_has_its_log_and_can_be_forced(page, router):
    visit(page, router, models={"a": router.standin("a", env=UNBUFFERED)})
    with router.stream("a", chunks=2, hang_after=1, print_lines=1, print_text="still here"):
        router.write(models={})
        expect(button(page, "Force unload a")).to_be_visible()
        button(page, "Log of a").click()
        expect(page.locator("#log")).to_contain_text("still here")
        button(page, "Force unload a").click()
        button(page, "Unload now").click()
        expect(row(page, "a")).to_have_count(0)


def test_the_filter_takes_words_in_any_order_and_lanes_show_whole_names(page, router):
    names = ["mlx-community/Qwen3-8B-4bit", "mlx-community/Qwen3-8B-8bit"]
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, router, models={name: router.standin("a") for name in names})
    router.ask(names[1])
    for words, found in [("4bit  qwen", names[:1]), ("loaded", names[1:]), ("unloaded", names[:1]), ("", names)]:
        page.get_by_label("Filter models").fill(words)
        expect(page.locator("#models tbody .name")).to_have_text(found)
    assert page.locator(".lane .name").evaluate("(name) => name.scrollWidth <= name.clientWidth")


def test_no_row_moves_as_the_queue_grows(page, router, threads):
    visit(page, router, models={name: router.standin(name) for name in "abcd"}, max_resident_models=1, fair_wait=60)
    with router.stream("a", chunks=2, hang_after=1):
        expect(row(page, "a")).to_contain_text("serving")
        place = button(page, "Load d").bounding_box()
        waiters = [threads.submit(router.ask, name) for name in "bcd"]
        expect(page.locator("#queue li")).to_have_count(3)
        assert button(page, "Load d").bounding_box() == place
    assert all(waiter.result().is_success for waiter in waiters)


def test_the_timeline_shows_a_prefetch(page, router):
    visit(page, router, models={name: router.standin(name) for name in "ab"})
    for _ in range(8):
        for name in "ab":
            router.ask(name, keep_alive=0, sleep=0.2)
        if "prefetching" in router.log:
            break
    expect(page.locator("#happenings li[data-type=prefetching]").first).to_contain_text("prefetch")
    expect(page.locator(".stay[data-type=prefetching]").first).to_be_visible()


def test_real_models_can_be_tried_and_what_they_say_stays_text(page, router):
    visit(page, router, models=main_job.models(router.folder))
    answers = page.locator(".said[data-who=model]")
    page.get_by_label("Model to try").select_option("chat")
    page.get_by_label("Your text").fill("What is the capital of France?")
    page.keyboard.press("Enter")
    expect(answers).to_contain_text(re.compile(r"Paris.*first token in [\d.]+ s · [\d.]+ tokens a second", re.DOTALL))

    page.get_by_label("Model to try").select_option("whisper")
    page.get_by_label("A recording").set_input_files(CLIP)
    button(page, "Transcribe").click()
    expect(answers).to_contain_text(CLIP_WORDS.split()[1], ignore_case=True)

    page.get_by_label("Model to try").select_option("voice")
    page.get_by_label("Your text").fill("Hello.")
    button(page, "Speak").click()
    wait_for(lambda: answers.locator("audio").evaluate("(audio) => audio.duration > 0.4"))

    chunk = json.dumps({"choices": [{"delta": {"content": MARKUP, "reasoning_content": MARKUP}}]})
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    page.get_by_label("Model to try").select_option("chat")
    page.get_by_label("Your text").fill(MARKUP)
    button(page, "Send").click()
    expect(answers.last).to_contain_text(f"{MARKUP}{MARKUP}The answer broke off.")
    assert page.locator("main img, main b").count() == 0


def test_a_recording_is_sent_when_it_is_done_and_not_when_it_is_cleared(page, router):
    visit(page, router, models={"a": router.standin("a", kind="stt")})
    sent = []
    page.route("**/transcriptions", lambda route: (sent.append(route), route.fulfill(json={"text": "heard"})))
    page.get_by_label("Model to try").select_option("a")
    for ending in ("Clear", "Done"):
        button(page, "Record").dblclick()
        expect(button(page, "Done")).to_be_visible()
        button(page, ending).click()
    expect(page.locator(".said .text")).to_have_text(["Your recording", "heard"])
    assert len(sent) == 1


def test_it_asks_for_a_key_and_offers_only_what_that_key_may_do(page, router):
    visit(page, router, models={"a": router.standin("a")}, api_keys=["secret-user"], admin_keys=["secret-admin"])
    expect(page.get_by_label("API key")).to_be_focused()
    give_key(page, "secret-wrong")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")

    give_key(page, "secret-user")
    expect(page.get_by_text("This key can only watch")).to_be_visible()
    expect(button(page, "Load a")).to_be_disabled()
    expect(page.get_by_text("Logs need an admin key.")).to_be_visible()

    button(page, "Change key").click()
    give_key(page, "secret-admin")
    button(page, "Load a").click()
    page.reload()
    expect(button(page, "Unload a")).to_be_enabled()

    button(page, "Forget key").click()
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#dashboard")).to_be_hidden()


def test_names_and_log_lines_stay_text_and_fit_a_phone(page, router, threads):
    name = MARKUP + "w" * 80
    models = {name: router.standin("a", env=UNBUFFERED, aliases=[f"{MARKUP}2"], max_concurrency=1)}
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, router, models=models)
    button(page, f"Load {name}").click()
    button(page, f"Log of {name}").click()
    with router.stream(name, print_lines=1, print_text=name * 3, chunks=2, hang_after=1):
        waiter = threads.submit(router.ask, name)
        expect(page.locator("#log")).to_have_text(f"line 0 {name * 3}")
        for place in ("#legend", "#queue", "#models", "#lanes", "#happenings", "#log-model"):
            expect(page.locator(place)).to_contain_text(name)
        assert page.locator("main img, main b").count() == 0
        for width in (320, 390, 780, 1000):
            page.set_viewport_size({"width": width, "height": 640})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert waiter.result().is_success


def test_the_log_follows_one_model_and_keeps_its_last_lines(page, router):
    visit(page, router, models={name: router.standin(name, env=UNBUFFERED) for name in "ab"})
    lines = page.locator("#log div")
    router.ask("a", print_lines=900, print_text="early")
    button(page, "Log of a").click()
    expect(lines).to_have_count(900)
    expect(lines.last).to_be_in_viewport()
    router.ask("a", print_lines=200, print_text="late")
    expect(lines.last).to_have_text("line 199 late")
    expect(lines).to_have_count(1000)
    assert page.locator("#log").evaluate("(log) => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    router.ask("b", print_lines=1, print_text="other")
    button(page, "Log of b").click()
    expect(lines).to_have_text(["line 0 other"])
    expect(page.locator("#happenings li")).to_have_count(2)


def test_light_and_dark_follow_the_system_and_both_are_legible(page, router):
    models = {"a": router.standin("a"), "b": router.standin("b"), "c": {"command": ["false", "${PORT}"]}}
    visit(page, router, models=models, max_resident_models=1)
    assert [router.ask(name).status_code for name in "cab"] == [502, 200, 200]
    expect(row(page, "b")).to_contain_text("ready")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.findall(r"\d+", background)[0]) < 128) == (scheme == "dark")
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_a_download_shows_its_progress(page, router):
    with Hub(router.folder / "huggingface") as hub:
        hub.publish("some/model", fake_model(large=True))
        hub.hold()
        env = hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "120"}
        visit(page, router, models={"a": {"model": "some/model"}}, spare_workers=0, env=env)
        button(page, "Load a").click()
        expect(row(page, "a")).to_contain_text(re.compile("downloading.*10 MB of 13 MB"))
        bar = page.get_by_role("progressbar", name="Download of a")
        assert bar.evaluate("(bar) => bar.value") == pytest.approx(0.84, abs=0.01)
        expect(button(page, "Cancel loading a")).to_be_enabled()
        button(page, "Cancel loading a").click()
        expect(bar).to_be_hidden()
        expect(page.locator("#happenings")).to_contain_text("cancelled the download of a")


def test_it_reconnects_by_itself_and_shows_only_the_new_routers_history(page, router):
    visit(page, router, models={name: router.standin(name) for name in "ab"}, memory_budget="off")
    router.ask("a")
    expect(page.locator("#happenings")).to_contain_text("loaded a")
    router.stop()
    expect(page.locator("#connection")).to_have_text("Reconnecting")
    router.start("--port", router.port)
    router.ask("b")
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#happenings li")).to_have_text([re.compile("loaded b")])
    expect(page.locator("#budget")).to_contain_text("no budget")


def test_only_the_pages_own_files_are_served_and_a_browser_is_sent_to_it(router):
    get = router.start(spare_workers=0).client.get
    assert "default-src 'self'" in get("/ui").headers["Content-Security-Policy"]
    assert get("/ui/").text == get("/ui").text
    assert get("/ui/main.js").headers["Content-Type"].startswith("text/javascript")
    assert [get(f"/ui/{name}").status_code for name in ("..%2Fpage.py", "%2Fetc%2Fhosts", "none.js")] == [404] * 3
    assert get("/", headers={"Accept": "text/html,*/*"}).headers["Location"] == "/ui"
    assert get("/").json()["name"] == "mlx-swap"
