"""What the engine assumes of the backends' undocumented caches. The other tests here compare whole answers."""

from importlib import import_module

import mlx.core as mx
import pytest

from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from workers.text.engine import caches


@pytest.fixture(params=["mlx_lm", "mlx_vlm"])
def library(request):
    return import_module(f"{request.param}.models.cache")


def fed(layer, tokens):
    layer.update_and_fetch(*[mx.ones((1, 2, tokens, 64))] * 2)
    return layer


def test_a_cache_grows_in_the_steps_that_the_estimates_assume(library):
    assert {each.step for each in (library.KVCache, library.BatchKVCache, library.QuantizedKVCache)} == {
        caches.GROWTH_TOKENS
    }


def test_only_a_cache_that_holds_its_whole_prompt_can_be_cut(library):
    window, chunked = fed(library.RotatingKVCache(8), 5), fed(library.ChunkedKVCache(4), 9)
    assert caches.can_cut([fed(library.KVCache(), 300), window, library.CacheList(fed(library.KVCache(), 1))])
    assert not caches.can_cut([window], after_tokens=3)
    assert not caches.can_cut([fed(window, 3)])
    assert not caches.can_cut([library.CacheList(library.KVCache(), library.ArraysCache(2))])
    chunked.maybe_trim_front()
    assert not caches.can_cut([chunked])


def test_a_cut_cache_keeps_nothing_beyond_its_end(library):
    for layer in (fed(library.KVCache(), 300), fed(library.KVCache(), 300).to_quantized(64, 4)):
        assert {array.shape[2] for array in caches.arrays(caches.cut(layer, 290))} == {10}


def test_a_cache_shares_a_batch_only_if_its_own_class_can_merge(library):
    class WithMore(library.KVCache):
        pass

    assert caches.layout([library.KVCache(), library.RotatingKVCache(8), library.ArraysCache(1)])
    assert caches.layout([library.QuantizedKVCache()]) is caches.layout([WithMore()]) is None


def test_a_row_taken_out_of_a_batch_does_not_keep_the_batch_alive(library):
    before_bytes = mx.get_active_memory()
    batch = library.ArraysCache(1)
    batch[0] = mx.random.normal((32, 50_000))
    mx.eval(batch[0])
    row = caches.detach(batch.extract(3))
    del batch
    mx.synchronize()
    assert mx.get_active_memory() - before_bytes < 2 * caches.size_bytes(row)


@pytest.mark.parametrize("kind", ["chat", "vlm"])
@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_the_estimate_of_a_cache_is_its_size_and_at_most_one_step_of_growth(kind, shape, checkpoint):
    with Rig(checkpoint(shape), kind, prompt_cache_size=1) as rig:
        assert rig.ask(prompt(300), 3).tokens
        rig.save()
        floor = rig.engine._floor
        assert floor.costs.cache_bytes(303 - caches.GROWTH_TOKENS) <= floor.prompts.size_bytes
        assert floor.prompts.size_bytes <= floor.costs.cache_bytes(303)


@pytest.mark.parametrize(("used", "allowed", "least", "most"), [(3, 1, 3, 4), (3, 4, 0.99, 1.01), (0.1, 1, 0.4, 0.5)])
def test_an_estimate_rises_when_a_step_passes_its_limit_and_falls_by_half_at_most(
    used, allowed, least, most, checkpoint
):
    with Rig(checkpoint()) as rig:
        costs = rig.engine._floor.costs
    first_bytes = costs.step_bytes("read", 1024, 1024)
    with costs.measuring("read", first_bytes, mx.get_active_memory() + allowed * first_bytes):
        mx.eval(mx.ones(int(used * first_bytes), mx.uint8))
        mx.synchronize()
    assert least < costs.step_bytes("read", 1024, 1024) / first_bytes < most
