"""The undocumented parts of mlx-lm, mlx-vlm and transformers that the chat API uses, each tried for what it does."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.workers.chat import scripted
from workers.text.chat import upstream


@pytest.mark.parametrize(
    ("template", "on_mlx_lm", "on_mlx_vlm"),
    [
        ("<tool_call> tool_call.name", "json_tools", "json_tools"),
        ("<tool_call>\n<function=", "qwen3_coder", "qwen3_coder"),
        ("<start_function_call>", "function_gemma", "function_gemma"),
        ("<|START_ACTION|>", None, "cohere2_moe"),
        ("{{ messages }}", None, None),
    ],
)
def test_a_tool_format_is_recognised_by_its_template(template, on_mlx_lm, on_mlx_vlm):
    found = [upstream.call_format(template, {}, None, processor) for processor in (None, object())]
    assert [each and each.name for each in found] == [on_mlx_lm, on_mlx_vlm]


def test_an_architectures_headers_are_found_and_a_template_in_code_renders(tmp_path):
    scripted.build(tmp_path, model_type="muse_spark")
    name = upstream.settings(SimpleNamespace(init_kwargs={}), str(tmp_path))["chat_template_type"]
    render, edges = upstream.coded_template("deepseek_v32"), upstream.header_edges(name)
    assert "Howdy" in render([{"role": "user", "content": "Howdy"}], add_generation_prompt=True, enable_thinking=True)
    assert set(edges["header"].values()) == {"reasoning", "opening", "call"}


def test_a_tokenizer_that_renders_in_code_names_its_thinking_variable():
    class Own:
        def apply_chat_template(self, messages, thinking=True):
            return ""

    assert upstream.thinking_variable(Own()) == ("thinking", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resolve_trust_remote_code", "get_class_in_module"])
def test_the_guard_on_a_models_own_code_fails_when_its_target_is_gone(name):
    program = f"""
import transformers.dynamic_module_utils as dynamic
from workers.text.huggingface import govern_remote_code
del dynamic.{name}
govern_remote_code(False, {{}})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stderr.splitlines()[-1].startswith("AttributeError")
    assert name in result.stderr.splitlines()[-1]
