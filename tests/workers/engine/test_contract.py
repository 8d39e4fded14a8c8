"""What the engine assumes of the backends' undocumented caches. The other tests here compare whole answers."""

from importlib import import_module

import mlx.core as mx
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from workers.text.engine import layers
from workers.text.engine.interface import Prompt


@pytest.fixture(params=["mlx_lm", "mlx_vlm"])
def library(request):
    return import_module(f"{request.param}.models.cache")


def fed(layer, tokens):
    layer.update_and_fetch(*[mx.ones((1, 2, tokens, 64))] * 2)
    return layer


def test_a_cache_grows_in_the_steps_that_the_estimates_assume(library):
    assert {each.step for each in (library.KVCache, library.BatchKVCache, library.QuantizedKVCache)} == {
        layers.GROWTH_TOKENS
    }


def test_only_a_cache_that_holds_its_whole_prompt_can_be_cut(library):
    window, chunked = fed(library.RotatingKVCache(8), 5), fed(library.ChunkedKVCache(4), 9)
    assert layers.can_cut([fed(library.KVCache(), 300), window, library.CacheList(fed(library.KVCache(), 1))])
    assert not layers.can_cut([window], after_tokens=3)
    assert not layers.can_cut([fed(window, 3)])
    assert not layers.can_cut([library.CacheList(library.KVCache(), library.ArraysCache(2))])
    chunked.maybe_trim_front()
    assert not layers.can_cut([chunked])


def test_a_cache_shares_a_batch_only_if_its_own_class_can_merge(library):
    class WithMore(library.KVCache):
        pass

    assert layers.can_merge([library.KVCache(), library.RotatingKVCache(8), library.ArraysCache(1)])
    assert not layers.can_merge([library.QuantizedKVCache()])
    assert not layers.can_merge([WithMore()])


def test_a_row_taken_out_of_a_batch_does_not_keep_the_batch_alive(library):
    before_bytes = mx.get_active_memory()
    batch = library.ArraysCache(1)
    batch[0] = mx.random.normal((32, 50_000))
    mx.eval(batch[0])
    (row,) = layers.take_rows(batch, [3])
    del batch
    mx.synchronize()
    assert mx.get_active_memory() - before_bytes < 2 * layers.size_bytes(row)


@pytest.mark.parametrize("kind", ["chat", "vlm"])
@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_the_estimate_of_a_state_is_its_size_and_at_most_one_step_of_growth(kind, shape, checkpoint):
    with Rig(checkpoint(shape), kind, prefill_step_size=16) as rig:
        costs, sizes = rig.engine._planner.estimates, []
        assert rig.ask(prompt(300), 3, lambda answer: sizes.append(layers.size_bytes(answer.running.layers))).tokens
        assert costs.state_bytes(303 - layers.GROWTH_TOKENS) <= sizes[-2] <= costs.state_bytes(303)


@pytest.mark.parametrize("shape", ["sliding", "recurrent"])
def test_a_checkpoint_copies_only_the_part_that_cannot_be_cut(shape, checkpoint):
    with Rig(checkpoint(shape)) as rig:
        costs = rig.engine._planner.estimates
        assert rig.ask(Prompt(prompt(2000), checkpoints=range(200, 2000, 200)), 1).tokens
        rig.save()
        assert costs.block_bytes(2000) < rig.engine._cache.size_bytes < 1.3 * costs.block_bytes(2000)
