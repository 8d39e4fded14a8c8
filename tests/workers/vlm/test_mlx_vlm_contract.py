"""The undocumented parts of mlx-vlm that the worker uses. An override that upstream stops calling fails silently."""

import inspect
from importlib import import_module

import pytest
from mlx_vlm.server import generation

from workers.vlm import upstream

APP = import_module("mlx_vlm.server.app")
OURS = {"__init__", "tool_call_end", "end", "_reported", "_checked_inputs"}
OVERRIDES = sorted(name for name, member in vars(upstream.Generator).items() if callable(member) and name not in OURS)


@pytest.mark.parametrize("name", OVERRIDES)
def test_each_overridden_method_is_still_called(name):
    assert callable(getattr(generation.ResponseGenerator, name))
    assert name == "generate" or f"self.{name}" in inspect.getsource(generation.ResponseGenerator)


def test_the_batching_thread_reads_media_only_through_the_method_that_is_guarded():
    assert inspect.getsource(generation).count("prepare_inputs(") == 1
    assert "prepare_inputs(" in inspect.getsource(generation.ResponseGenerator._cpu_preprocess)


def test_routes_still_get_their_model_through_the_name_that_is_replaced(monkeypatch):
    monkeypatch.setattr("mlx_vlm.server.get_cached_model", lambda *_: "ours")
    assert upstream.openai.get_cached_model("") == upstream.anthropic.get_cached_model("") == "ours"


def test_every_setting_that_is_passed_on_exists():
    ours = {"draft_model", "apc_enabled", "apc_memory_max_gb", "apc_disk_enabled", "token_queue_timeout"}
    assert upstream._PASSED_ON | ours | {"apc_memory_reserve_gb"} <= vars(APP.runtime.config).keys()
