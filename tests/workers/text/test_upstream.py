"""The undocumented parts of mlx-lm, mlx-vlm and transformers that the chat API uses, each tried for what it does."""

import subprocess
import sys
from functools import partial

import pytest
from transformers import PreTrainedTokenizerFast

from tests.workers.text.planning import Rig, talk


def test_a_template_that_mlx_lm_has_in_code_renders():
    rig = Rig(None, tokenizer_class=partial(PreTrainedTokenizerFast, chat_template_type="deepseek_v32"))
    assert rig.text(talk("user:Howdy"), enable_thinking=True).endswith("Howdy<\uff5cAssistant\uff5c><think>")
    assert rig.text(talk("user:Howdy"), enable_thinking=False).endswith("</think>")


def test_a_tokenizer_that_renders_in_code_is_told_to_think_under_its_own_name():
    class Own(PreTrainedTokenizerFast):
        def apply_chat_template(self, messages, thinking=True, **_):
            return f"{messages[0]['content']} {thinking}"

    rig = Rig(None, tokenizer_class=Own)
    assert [rig.text(talk("user:A"), enable_thinking=wish) for wish in (None, False)] == ["A True", "A False"]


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
