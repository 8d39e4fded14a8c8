"""The undocumented parts of mlx-lm that the worker leans on. An override that upstream stops calling fails silently."""

import dataclasses
import inspect
import re

import pytest
from mlx_lm import server

from workers.chat.request import ChatOptions
from workers.chat.upstream import Engine

SOURCE = inspect.getsource(server.ResponseGenerator)


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", ["_run_generate", "_next_request", "_serve_single", "_tokenize", "_log_cache_stats"])
def test_each_overridden_method_is_still_called_with_the_same_arguments(name):
    assert parameters(getattr(Engine, name)) == parameters(getattr(server.ResponseGenerator, name))
    assert f"self.{name}" in SOURCE


@pytest.mark.parametrize("use", ["in self._time_budget", "while not self._stop", "self._generation_thread = "])
def test_each_attribute_that_is_set_or_read_is_still_used(use):
    assert use in SOURCE


def test_the_model_is_still_loaded_through_the_name_that_is_replaced():
    assert re.search(r"config = load\(", inspect.getsource(server.ModelProvider._load))


def test_every_flag_that_is_read_is_supplied():
    read = set(re.findall(r"cli_args\.(\w+)", SOURCE + inspect.getsource(server.ModelProvider)))
    assert read - ChatOptions.model_fields.keys() == {
        "model",
        "trust_remote_code",
        "pipeline",
        "use_default_chat_template",
    }


def test_a_request_still_has_the_fields_that_are_given_by_position():
    names = [field.name for field in dataclasses.fields(server.CompletionRequest)]
    assert names == ["request_type", "prompt", "messages", "tools", "role_mapping"]
