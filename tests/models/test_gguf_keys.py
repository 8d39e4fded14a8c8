"""A real llama-server lends no key's prompt to another, from a slot or from the store."""

import pytest

from tests.support.router import CHAT
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.slow

SECRET = "The number of the safe is 481516, and nobody else may learn it."
MESSAGES = [{"role": "user", "content": SECRET}]
LENGTHS = {"max_tokens": 2, "temperature": 0}
# Each route, with a request and the way to its count of reused tokens.
ROUTES = {
    CHAT: ({"messages": MESSAGES, **LENGTHS}, "usage.prompt_tokens_details.cached_tokens"),
    "/v1/completions": ({"prompt": SECRET, **LENGTHS}, "usage.prompt_tokens_details.cached_tokens"),
    "/v1/messages": ({"messages": MESSAGES, **LENGTHS}, "usage.cache_read_input_tokens"),
    "/v1/responses": ({"input": SECRET, "max_output_tokens": 16}, "usage.input_tokens_details.cached_tokens"),
    "/upstream/tiny/completion": ({"prompt": SECRET, "n_predict": 2}, "timings.cache_n"),
}


@pytest.fixture
def served(router, program, tmp_path):
    program("llama-server")
    env = {"LLAMA_ARG_THREADS": "1", "LLAMA_ARG_CACHE_RAM": "100"}
    model = {"model": str(write_gguf(tmp_path / "tiny.gguf")), "env": env}
    return router.start(key="sk-ann", api_keys=["sk-ann", "sk-bob"], spare_workers=0, models={"tiny": model})


def reused_tokens(router, key, route=CHAT, **fields):
    body, path = ROUTES[route]
    headers = {"Authorization": f"Bearer {key}"}
    found = router.client.post(route, json={"model": "tiny", **body, **fields}, headers=headers).raise_for_status()
    value = found.json()
    for name in path.split("."):
        value = value[name]
    return value


def test_on_every_route_a_prompt_is_reused_for_its_own_key_alone(served):
    for route in ROUTES:
        served.client.delete("/api/prompts").raise_for_status()
        reused = [reused_tokens(served, key, route) for key in ("sk-ann", "sk-ann", "sk-bob", "sk-bob")]
        assert reused[0] == reused[2] == 0 and min(reused[1], reused[3]) > 50, (route, reused)


def test_both_keys_conversations_outlast_an_eviction_and_stay_apart(served):
    reused_tokens(served, "sk-ann")
    served.unload("tiny").raise_for_status()
    assert reused_tokens(served, "sk-bob") == 0
    assert reused_tokens(served, "sk-ann") > 50
    served.unload("tiny").raise_for_status()
    assert min(reused_tokens(served, key) for key in ("sk-bob", "sk-ann")) > 50


@pytest.mark.parametrize("fields", [{"id_slot": 0}, {"n": 2}], ids=["a named slot", "several choices"])
def test_a_request_that_could_reach_other_slots_finds_no_other_keys_prompt(served, fields):
    reused_tokens(served, "sk-ann")
    assert reused_tokens(served, "sk-bob", **fields) == 0
    assert served.client.get("/upstream/tiny/slots").status_code == 403
