from functools import cache

import mlx.core as mx
import pytest

from tests.workers.engine import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model of this shape. Tests must not change it."""
    return cache(lambda shape="plain", **changes: tiny.build(tmp_path_factory.mktemp(shape) / "m", shape, **changes))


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
