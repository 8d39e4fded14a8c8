from functools import cache

import mlx.core as mx
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.seeing import build


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model of this shape. Tests must not change it."""
    return cache(lambda shape="plain", **changes: tiny.build(tmp_path_factory.mktemp(shape) / "m", shape, **changes))


@pytest.fixture(scope="session")
def _families(tmp_path_factory):
    return cache(lambda name: build(tmp_path_factory.mktemp(name) / "m", name))


@pytest.fixture
def seeing(_families, monkeypatch):
    """The folder of a tiny model of this family of mlx-vlm's. It has no processor, so `shown` makes its prompts."""
    from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
    from mlx_vlm.utils import StoppingCriteria
    from transformers import PreTrainedTokenizerFast

    def load_processor(path, *_, **__):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
        tokenizer.detokenizer = NaiveStreamingDetokenizer(tokenizer)
        tokenizer.stopping_criteria = StoppingCriteria([0], tokenizer)
        return tokenizer

    monkeypatch.setattr("mlx_vlm.utils.load_image_processor", lambda *_, **__: None)
    monkeypatch.setattr("mlx_vlm.utils.load_processor", load_processor)
    mx.disable_compile()  # on a CPU, compiling each family's kernels takes longer than all of its answers
    yield _families
    mx.enable_compile()


@pytest.fixture(scope="session")
def reference():
    """What mlx-lm's own loop answers, greedily."""
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    load = cache(lambda folder: load_model(folder)[0])

    def answer(folder, tokens, count=8, **settings):
        return [token for token, _ in generate_step(mx.array(tokens), load(folder), max_tokens=count, **settings)]

    return answer


@pytest.fixture(autouse=True)
def _own_limits():
    """An engine sets MLX's limits for the whole process, which other tests share."""
    yield
    mx.set_memory_limit(2**40)
