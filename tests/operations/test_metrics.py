import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from router.api.metrics import ROUTER_GAUGES
from tests.operations.shipped import CONFIG, ROOT, edited, serving
from tests.support.router import CHAT, Router, free_port, wait_for
from tests.workers.chat import scripted
from tests.workers.chat.clients import user

pytestmark = pytest.mark.slow

ODD_NAME = 'say "hi"\\ü'
DASHBOARD = json.loads((CONFIG / "grafana/dashboard.json").read_text())
RULES = yaml.safe_load((CONFIG / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
MANUAL = ROOT / "docs/monitoring.md"


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A router that has loaded, evicted, killed, lost and failed to start a worker."""
    with Router(tmp_path_factory.mktemp("router")) as router:
        models = {
            "a": router.standin("a", "--memory-mb", 50),
            "stubborn": router.standin("stubborn", "--ignore-sigterm", stop_timeout=0.2),
            "crashing": router.standin("crashing"),
            "broken": router.standin("broken", "--fail-while", router.registry_path),
            ODD_NAME: router.standin("odd"),
        }
        router.start(models=models, max_resident_models=1, memory_budget="2GB")
        assert [router.ask(name).status_code for name in ("a", "a", "stubborn")] == [200] * 3
        assert router.unload("stubborn").status_code == 204
        assert router.ask("crashing", crash_after=0).status_code == 502
        assert router.ask("broken").status_code == 502
        assert router.ask("a", status=418).status_code == 418
        yield router


def families(router):
    return list(text_string_to_metric_families(router.client.get("/metrics").text))


def series_names(router):
    names = set(re.findall(r"^# TYPE (mlx_swap_\w+)", router.client.get("/metrics").text, re.MULTILINE))
    return names | {f"mlx_swap_{name}" for name, _ in ROUTER_GAUGES.values()}  # one exists on macOS only


def test_the_series_count_what_happened(used):
    assert used.metric("requests_total", model="a", route=CHAT, status="200") == 2
    assert used.metric("requests_total", model="a", route=CHAT, status="418") == 1
    assert used.metric("requests_total", status="502") == 2
    assert used.metric("loads_total", model="a", result="success") == 2
    assert used.metric("loads_total", result="failure") == used.metric("loads_total", model="broken") == 1
    assert used.metric("evictions_total", model="a", reason="capacity") == 1
    assert used.metric("evictions_total", model="stubborn", reason="manual") == 1
    assert used.metric("evictions_total") == 2
    assert used.metric("released_bytes_total", model="a") > 50e6
    assert used.metric("worker_crashes_total") == used.metric("worker_crashes_total", model="crashing") == 1
    assert used.metric("forced_kills_total") == used.metric("forced_kills_total", model="stubborn") == 1
    for name, count in {"request_duration": 3, "first_byte": 3, "queue_wait": 3, "load_duration": 2}.items():
        assert used.metric(f"{name}_seconds_count", model="a") == count
    assert used.metric("drain_duration_seconds_count") == used.metric("eviction_duration_seconds_count") == 2
    assert used.metric("eviction_duration_seconds_sum", model="stubborn") >= 0.2


def test_the_gauges_show_the_present(used):
    assert used.metric("memory_budget_bytes") == 2e9
    # From one scrape, since a reading may come between two.
    samples = [sample for family in families(used) for sample in family.samples]
    values = {(each.name.removeprefix("mlx_swap_"), each.labels.get("model")): each.value for each in samples}
    all_workers = sum(value for (name, _), value in values.items() if name == "worker_memory_bytes")
    assert 50e6 < values["worker_memory_bytes", "a"] == all_workers < 500e6
    assert values["memory_charged_bytes", None] >= values["worker_charged_bytes", "a"] > 50e6
    assert used.metric("worker_state", model="a", state="ready") == 1
    assert used.metric("worker_state", model=ODD_NAME, state="unloaded") == 1
    assert used.metric("worker_state") == 5
    assert 0 < used.metric("system_memory_available_bytes") < used.metric("system_memory_total_bytes")


def test_running_and_waiting_requests_are_counted_until_they_end(router, threads):
    router.start(models={"a": router.standin("a", max_concurrency=1)})
    with router.stream("a", chunks=2, hang_after=1):
        waiters = [threads.submit(router.ask, "a") for _ in range(2)]
        wait_for(lambda: router.metric("queued_requests", model="a") == 2)
        assert router.metric("in_flight_requests", model="a") == 1
        wait_for(lambda: router.metric("oldest_waiter_age_seconds", model="a") > 0.2)
    assert [waiter.result().status_code for waiter in waiters] == [200, 200]
    wait_for(lambda: router.metric("requests_total") == 3)
    assert router.metric("requests_total", status="499") == 1
    for name in ("queued_requests", "in_flight_requests", "oldest_waiter_age_seconds"):
        assert router.metric(name) == 0


def test_a_name_or_route_that_a_client_made_up_never_becomes_a_label(router):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(router.folder / "hub")}
    router.start(models={"a": router.standin("a")}, allow_unlisted=["made-up/*"], spare_workers=0, env=env)
    assert router.ask("made-up").status_code == 404
    assert router.ask("made-up/allowed-but-absent").is_error
    assert router.client.post("/v1/made-up", json={"model": "a"}).is_success
    assert router.client.get("/upstream/a/made-up").is_success
    assert router.client.get("/upstream/made-up/x").is_error
    assert router.client.get("/made-up").is_error
    assert "made-up" not in router.client.get("/metrics").text
    assert router.metric("requests_total", model="unknown") == 3
    assert router.metric("requests_total", model="a", route="other") == 1
    assert router.metric("requests_total", model="a", route="/upstream") == 1


def test_counters_start_at_zero_so_that_their_first_step_is_seen(used):
    samples = [sample for family in families(used) for sample in family.samples]
    unused = {sample.name: sample.value for sample in samples if sample.labels.get("model") == ODD_NAME}
    for name in ("loads", "evictions", "released_bytes", "worker_crashes", "forced_kills"):
        assert unused[f"mlx_swap_{name}_total"] == 0


def test_the_manual_lists_every_series_and_alert_and_no_others(used):
    manual = MANUAL.read_text()
    listed = {f"mlx_swap_{name}" for name in re.findall(r"^\| `([a-z_]+)` \|", manual, re.MULTILINE)}
    assert listed == series_names(used)
    assert set(re.findall(r"`(MlxSwap\w+)`", manual)) == {rule["alert"] for rule in RULES}


def test_the_alerts_use_only_series_that_exist(used):
    exported = {sample.name for family in families(used) for sample in family.samples}
    assert {name for rule in RULES for name in re.findall(r"mlx_swap_(?!front)\w+", rule["expr"])} <= exported


def promtool(program, *arguments, text=None):
    result = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_promtool_accepts_the_metrics(program, used):
    assert promtool(program, "check", "metrics", text=used.client.get("/metrics").text) == (0, "")


def test_each_alert_fires_when_it_should_and_only_then(program):
    cases = Path(__file__).with_name("alerts_test.yml")
    status, output = promtool(program, "test", "rules", cases)
    assert status == 0, output
    assert all(rule["alert"] in cases.read_text() for rule in RULES)


def test_a_real_prometheus_has_data_for_every_dashboard_query(program, tmp_path, tmp_path_factory, router):
    command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{(port := free_port())}"]
    chat = {"model": str(scripted.build(tmp_path_factory.mktemp("scripted"))), "kind": "chat"}
    router.start(models={"a": router.standin("a"), "b": chat}, max_resident_models=1, spare_workers=0)
    assert router.ask("a").is_success
    changes = {"127.0.0.1:8000": f"127.0.0.1:{router.port}", "15s": "1s"}
    (tmp_path / "prometheus.yml").write_text(edited("prometheus/prometheus.yml", changes))
    (tmp_path / "alerts.yml").write_text(edited("prometheus/alerts.yml", {}))
    command += [f"--config.file={tmp_path / 'prometheus.yml'}", f"--storage.tsdb.path={tmp_path / 'data'}"]

    queries = {target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]}
    variables = (
        re.fullmatch(r"label_values\((.*), (\w+)\)", each["query"]) for each in DASHBOARD["templating"]["list"]
    )
    queries |= {f'{found[1].split("{")[0]}{{{found[2]}!=""}}' for found in variables if found}

    with serving(command, port, "/-/ready") as prometheus:

        def has_data(query):
            query = re.sub(r"\$__\w*interval", "1m", re.sub(r"\$(instance|model)", ".*", query))
            answer = prometheus.get("/api/v1/query", params={"query": query})
            assert answer.is_success, (query, answer.text)
            return any(each["value"][1] != "NaN" for each in answer.json()["data"]["result"])

        def all_have_data():
            assert router.ask("b", messages=user("[hello]")).is_success
            queries.difference_update([query for query in queries if has_data(query)])
            print(queries)
            return not queries

        wait_for(all_have_data, interval=0.5)
        [group] = prometheus.get("/api/v1/rules").json()["data"]["groups"]
        assert [(rule["name"], rule["health"], rule["state"]) for rule in group["rules"]] == [
            (rule["alert"], "ok", "inactive") for rule in RULES
        ]


def test_guesses_are_counted_as_used_or_wasted(router):
    router.start(models={name: router.standin(name, memory="100MB", idle_ttl=600) for name in "ab"})

    def a_brings_b():
        """With `b` pushed out by its short keep_alive, which unlike an unload doesn't stand against a guess."""
        assert router.ask("a", sleep=0.2).is_success
        is_guessed = router.model("b")["prefetched"]
        if not is_guessed:
            assert router.ask("b", keep_alive=0).is_success
            router.wait_until("b", state="unloaded")
        return is_guessed

    wait_for(a_brings_b)
    assert router.ask("b", keep_alive=0).is_success
    assert router.metric("prefetches_total", model="b", result="used") == router.metric("prefetches_total") == 1
    router.wait_until("b", state="unloaded")
    wait_for(a_brings_b)
    router.unload("b")
    assert router.metric("prefetches_total", model="b", result="wasted") == 1
