import random

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step

from tests.support import families


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_greedy_text_depends_on_a_block_that_is_beyond_every_window(family, tmp_path):
    model, tokenizer = mlx_lm.load(str(families.build(tmp_path, family)))
    words = tokenizer.encode("".join(f" {word}" for word in families.WORDS), add_special_tokens=False)
    assert len(words) == len(families.WORDS)
    rng = random.Random(0)
    rest = rng.choices(words, k=600)
    prompts = [mx.array(rng.choices(words, k=256) + rest) for _ in range(2)]
    one, other = ([token for token, _ in generate_step(prompt, model, max_tokens=8)] for prompt in prompts)
    assert one != other and set(one + other) <= set(words)
