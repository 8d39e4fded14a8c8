"""Keys with a name, a priority or a list of models, and what a key that may not read logs is told."""

import json
import re

import httpx
import pytest

from router.calls.caller import Caller
from router.config import Sources, load
from router.models.names import Names
from tests.calls.support import error_of, shared_router
from tests.support.router import CHAT, wait_for

KIDS, NARROW, PLAIN, HELPER, JOBS = (
    {"Authorization": f"Bearer secret-{name}"} for name in ("kids", "narrow", "plain", "helper", "jobs")
)
HIDDEN = "payroll"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        models = {
            "story": router.standin("story", aliases=["tale", "fable"], kind="tts"),
            HIDDEN: router.standin(HIDDEN, aliases=[f"{HIDDEN}-fast"], kind="tts"),
            "broken": router.standin("broken", "--fail-while", router.registry_path),
            "crashing": router.standin("crashing"),
        }
        models["single"] = router.standin("single", max_concurrency=1)
        models["hasty"] = router.standin("hasty", queue_timeout=0.2)
        api_keys = [
            {"key": "secret-kids", "name": "kids", "models": ["story", "hast*"]},
            {"key": "secret-jobs", "name": "jobs", "priority": "low"},
            {"key": "secret-narrow", "models": ["tale"]},
            "secret-plain",
        ]
        admin_keys = [{"key": "secret-root", "name": "root"}, {"key": "secret-helper", "models": ["story"]}]
        settings = {"api_keys": api_keys, "admin_keys": admin_keys, "max_resident_models": 1, "prefetch": "off"}
        yield router.start("--log-level", "debug", key="secret-root", models=models, fair_wait=0.05, **settings)
    assert "secret" not in router.log


def ask(router, key, model, **fields):
    return router.client.post(CHAT, json={"model": model, **fields}, headers=key)


def first_events(router, key):
    """All the history, which ends with the first status."""
    lines = []
    with router.client.stream("GET", "/api/events", headers=key) as response:
        for line in response.iter_lines():
            lines.append(line)
            if lines[-2:-1] == ["event: status"]:
                return "\n".join(lines)
    raise AssertionError(lines)


def test_a_model_covers_its_aliases_but_an_alias_only_itself(router):
    assert [ask(router, KIDS, name).status_code for name in ("story", "TALE", "fable:latest")] == [200] * 3
    assert [ask(router, NARROW, name).status_code for name in ("tale", "story", "fable")] == [200, 404, 404]
    assert [card["id"] for card in router.client.get("/v1/models", headers=NARROW).json()["data"]] == ["tale"]
    [model] = router.client.get("/api/status", headers=NARROW).json()["models"]
    assert (model["id"], model["aliases"]) == ("story", ["tale"])


@pytest.mark.parametrize(
    "route",
    ["POST /v1/embeddings?model={}", "GET /v1/models/{}", "GET /upstream/{}/health", "GET /v1/audio/voices?model={}"],
)
def test_a_model_outside_the_list_gets_the_answer_of_one_that_does_not_exist(router, route):
    headers = KIDS | {"X-Request-Id": "same"}
    hidden, absent = (router.client.request(*route.format(n).split(), headers=headers) for n in (HIDDEN, "payrole"))
    assert error_of(hidden) == (404, "model_not_found")
    assert hidden.text.replace(HIDDEN, "payrole") == absent.text
    assert "Did you mean 'story'" in ask(router, KIDS, "stori").text


def test_nothing_that_such_a_key_can_read_names_another_model(router, threads):
    assert ask(router, KIDS, "story").is_success
    with router.stream(HIDDEN, chunks=2, hang_after=1):
        refused = ask(router, KIDS, "hasty")
        waiter = threads.submit(ask, router, KIDS, "story")
        assert HIDDEN in router.wait_until("story", queued=1)["waiting_for"]
        paths = ("/v1/models", "/v1/audio/models", "/api/status", "/metrics")
        texts = [router.client.get(path, headers=KIDS).raise_for_status().text for path in paths]
        texts += [re.sub(r'"route":"[^"]*"', "", first_events(router, KIDS))]  # its own requests, as it typed them
    assert error_of(refused) == (503, "queue_timeout") and "another model" in refused.text
    assert all("story" in text and HIDDEN not in text for text in texts) and HIDDEN not in refused.text
    assert f"for {HIDDEN}" in first_events(router, PLAIN) and "for another model" in texts[-1]
    assert waiter.result().is_success


def test_an_admin_key_with_a_list_operates_only_those_models(router):
    def status_of(route):
        return router.client.request(*route.split(), headers=HELPER).status_code

    routes = ["POST /v1/models?model_name={}", "GET /api/logs?model={}", "DELETE /api/prompts?model={}"]
    assert [status_of(route.format("story")) for route in routes] == [200] * 3
    assert router.load(HIDDEN).is_success
    assert [status_of(route.format(HIDDEN)) for route in [*routes, "DELETE /v1/models?model_name={}"]] == [404] * 4
    assert status_of("POST /api/reload") == status_of("DELETE /api/prompts") == 403


def test_a_keys_name_labels_its_requests_in_metrics_and_the_log(router):
    before = router.metric("requests_total", key="jobs"), router.metric("queue_wait_seconds_count", priority="low")
    assert router.ask("story").is_success and ask(router, JOBS, "story", service_tier="priority").is_success
    wait_for(lambda: router.metric("requests_total", key="jobs") == before[0] + 1)
    assert router.metric("queue_wait_seconds_count", priority="low") == before[1] + 1
    wait_for(lambda: "status=200 key=jobs model=story" in router.log)
    for_all, for_kids = (router.client.get("/metrics", headers=key).text for key in (PLAIN, KIDS))
    assert 'key="root"' in for_all and 'key="root"' not in for_kids and "secret" not in for_all


def test_a_key_that_may_not_read_logs_never_gets_a_workers_output(router):
    failed, backing_off = ask(router, PLAIN, "broken"), ask(router, PLAIN, "broken")
    broken_off = []
    with (
        pytest.raises(httpx.TransportError),
        router.client.stream(
            "POST", CHAT, json={"model": "crashing", "chunks": 2, "crash_after": 1}, headers=PLAIN
        ) as s,
    ):
        broken_off.extend(s.iter_lines())
    wait_for(lambda: "crashing failed" in router.log)
    told = [failed.text, backing_off.text, json.dumps(broken_off), first_events(router, PLAIN)]
    told.append(router.client.get("/api/status", headers=PLAIN).text)
    assert all("exited with status" in text and "standin:" not in text for text in told), told
    assert "standin: the weights are corrupt" in router.model("broken")["error"]
    assert "standin: crashing as asked" in first_events(router, None)


def test_a_browser_and_ollamas_check_for_life_need_no_key_at_the_root(router):
    no_key = {"Authorization": ""}
    browser = router.client.get("/", headers=no_key | {"Accept": "text/html,*/*"}, follow_redirects=True)
    assert (browser.status_code, browser.url.path) == (200, "/ui")
    assert (
        router.client.head("/", headers=no_key).status_code,
        router.client.get("/", headers=no_key).status_code,
    ) == (
        200,
        401,
    )


REGISTRY = """
api_keys: [plain, {key: low, priority: low}, {key: normal, priority: normal}, {key: high, priority: high}]
models:
  usual: {url: "http://127.0.0.1:1", aliases: {urgent: {priority: high}, bulk: {service_tier: flex}}}
  batch: {url: "http://127.0.0.1:1", priority: low, aliases: {spoken: {priority: high}}}
  thrifty: {url: "http://127.0.0.1:1", defaults: {service_tier: flex}}
"""


@pytest.mark.parametrize(
    ("asked", "name", "key", "expected"),
    [
        (None, "usual", "plain", "normal"),
        (None, "batch", "plain", "low"),
        (None, "thrifty", "plain", "low"),
        (None, "batch", "normal", "normal"),
        (None, "thrifty", "high", "high"),
        (None, "spoken", "plain", "high"),
        (None, "bulk", "high", "low"),
        (None, "urgent", "normal", "normal"),
        ("low", "urgent", "high", "low"),
        ("high", "batch", "plain", "high"),
        ("high", "usual", "low", "low"),
    ],
)
def test_the_priority_is_the_requests_the_aliass_the_keys_or_the_models_up_to_the_keys(
    tmp_path, asked, name, key, expected
):
    (path := tmp_path / "registry.yaml").write_text(REGISTRY)
    config = load(Sources(path))
    caller = Caller(next(each for each in config.keys if each.key == key), priority=asked)
    assert caller.priority_for(Names(config).resolve(name)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"json": {"model": "story", "service_tier": "priority"}}, "high"),
        ({"json": {"model": "story", "service_tier": "flex"}, "headers": {"X-Priority": "high"}}, "low"),
        ({"json": {"model": "story", "service_tier": "auto"}, "headers": {"X-Priority": "High"}}, "high"),
        ({"json": {"model": "story", "service_tier": ["flex"]}}, "normal"),
        ({"files": {"model": (None, "story"), "service_tier": (None, "flex")}}, "low"),
        ({"json": {"pad": "x" * 200_000, "model": "story", "service_tier": "flex"}}, "low"),
    ],
    ids=["tier", "tier first", "header", "no tier", "form", "large"],
)
def test_a_request_asks_with_service_tier_or_a_header(router, options, expected):
    before = router.metric("queue_wait_seconds_count", priority=expected)
    assert router.client.post(CHAT, **options).is_success
    assert router.metric("queue_wait_seconds_count", priority=expected) == before + 1


def test_a_misspelt_priority_is_refused(router):
    assert error_of(ask(router, {"X-Priority": "urgent"}, "story")) == (400, "invalid_priority")


def test_the_queue_serves_a_higher_priority_first(router, threads):
    with router.stream("single", chunks=2, hang_after=1):
        answers = []
        for count, key in enumerate((JOBS, PLAIN, PLAIN | {"X-Priority": "high"}), 1):
            answers.append(threads.submit(ask, router, key, "single", chunks=1))
            status = router.wait_until("single", queued=count)
        assert status["queued_by_priority"] == {"high": 1, "normal": 1, "low": 1}
    sent_at = [json.loads(each.result().text.split("data: ")[1])["sent_at"] for each in answers]
    assert sent_at == sorted(sent_at, reverse=True)
