"""Wherever a slip puts a secret, the error doesn't repeat it."""

import pytest

from router.config import ConfigError, Sources, load

SECRET = "sk-hunter2"
FAR = "models:\n  far:\n    url: http://127.0.0.1:9\n"


@pytest.mark.parametrize(
    "text",
    [
        "models: {far: {url: 'http://x', api_key:SECRET}}",
        "models: {far: {url: 'http://x', apikey:SECRET}}",
        "models: {far: {url: 'http://x', SECRET}}",
        "models: {api_key:SECRET: {url: 'http://x'}}",
        "models: {a: {model: a/b, env: {HF_TOKEN:SECRET}}}",
        "models: {a: {model: a/b, env: {hf-token=SECRET}}}",
        "models:\n  a:\n    model: a/b\n      api_key:SECRET",
        FAR + "    api_key:SECRET",
        FAR + "    api_key:SECRET: x",
        FAR + "    idle_ttl: 5m\n      api_key:SECRET",
        FAR + "    api_key: *SECRET",
        FAR + "    api_key: !SECRET! x",
        *(FAR + f"    {key}: ${{KEY}}" for key in ("kind", "idle_ttl", "max_queue", "priority", "apis")),
        *(f"{key}: SECRET" for key in ("memory_budget", "eviction", "port", "host", "wyoming_port")),
        "{api_keys:SECRET}",
        "api_keys: [{SECRET: me}]",
        "api_keys: [{SECRET: a, SECRET: b}]",
        "api_keys: [{key: k, models: [far, SECRET]}]\n" + FAR,
        "default_models: {chat: SECRET}\n" + FAR,
    ],
)
def test_no_error_repeats_it(tmp_path, text):
    (path := tmp_path / "r.yaml").write_text(text.replace("SECRET", SECRET) + "\n")
    with pytest.raises(ConfigError, match=r"r\.yaml:\d") as caught:
        load(Sources(path, environ={"KEY": SECRET}))
    assert "hunter" not in str(caught.value)
