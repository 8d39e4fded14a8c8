"""A successor answers as its predecessor would have, from what that one saved, or else from nothing."""

import errno
import os
import random
import shutil
import stat

import pytest

from tests.support.router import wait_for
from tests.workers.engine import tiny
from tests.workers.engine.rig import Rig, prompt
from workers.text.engine.cache import store as store_module
from workers.text.engine.interface import Prompt

pytestmark = pytest.mark.slow

FIRST = prompt(60)
LATER = FIRST + prompt(9, 1)
QUANTIZED = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 0}


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store" / "model"


def files(store):
    return sorted(store.iterdir()) if store.exists() else []


def events(rig):
    rig.save(0)  # its answer comes after every earlier message
    return [message["event"] for message in rig.said("store")]


def saved_by(folder, store, *prompts, **settings):
    with Rig(folder, store=store, **settings) as rig:
        for tokens in prompts or [FIRST]:
            assert rig.ask(tokens, 1).tokens
        return rig.save()


@pytest.mark.parametrize(
    ("kind", "shape", "settings"),
    [
        *((kind, shape, {}) for kind in ("chat", "vlm") for shape in tiny.SHAPES),
        *((kind, shape, QUANTIZED) for kind in ("chat", "vlm") for shape in ("plain", "sliding")),
        ("vlm", "plain", {"kv_bits": 3.5, "kv_quant_scheme": "turboquant", "quantized_kv_start": 0}),
    ],
    ids=lambda value: value.get("kv_bits", "whole") if isinstance(value, dict) else value,
)
def test_a_conversation_goes_on_as_if_its_worker_had_stayed(kind, shape, settings, checkpoint, store):
    with Rig(checkpoint(shape), kind, store, **settings) as rig:
        answer = rig.ask(Prompt(FIRST, checkpoints=[40])).tokens
        assert rig.save()["entries"] > 0
        turns = [FIRST + answer + prompt(9, 1), FIRST[:40] + prompt(9, 2)]
        stayed = [(later.tokens, later.last.cached_tokens) for later in map(rig.ask, turns)]
    with Rig(checkpoint(shape), kind, store, **settings) as rig:
        assert [(later.tokens, later.last.cached_tokens) for later in map(rig.ask, turns)] == stayed
        assert [cached for _, cached in stayed] == [67, 40]
        assert events(rig)[0] == "hit"


def test_files_are_private_and_are_written_once(checkpoint, store):
    said = saved_by(checkpoint(), store)
    (file,) = files(store)
    assert said == {"op": "saved", "entries": 1, "tokens": 60, "bytes": file.stat().st_size}
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(store.stat().st_mode)) == (0o600, 0o700)
    inode = file.stat().st_ino
    assert saved_by(checkpoint(), store, FIRST, FIRST[:30])["entries"] == 0
    assert [each.stat().st_ino for each in files(store)] == [inode]
    assert saved_by(checkpoint(), store, LATER)["tokens"] == 9
    assert (len(files(store)), file.stat().st_ino) == (2, inode)


def test_an_entry_is_read_only_when_a_request_matches_it(checkpoint, store, monkeypatch):
    saved_by(checkpoint(), store)
    monkeypatch.setattr(store_module.Store, "read", lambda *_: pytest.fail("it was read"))
    with Rig(checkpoint(), store=store) as rig:
        assert rig.ask(FIRST[:1] + prompt(60, 5)).last.cached_tokens == 0
        assert events(rig) == ["miss"]


def test_the_most_recent_are_saved_when_not_all_fit(checkpoint, store):
    one_bytes = saved_by(checkpoint(), store)["bytes"]
    shutil.rmtree(store)
    prompts = [prompt(60, seed) for seed in (1, 2, 3, 4)]
    assert saved_by(checkpoint(), store, *prompts, store_bytes=int(2.5 * one_bytes))["entries"] == 2
    with Rig(checkpoint(), store=store) as rig:
        assert [rig.ask(tokens).last.cached_tokens for tokens in prompts] == [0, 0, 59, 59]


def test_a_save_that_runs_out_of_time_or_disk_leaves_nothing_and_costs_nothing_else(checkpoint, store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Rig(checkpoint(), store=store) as rig:
        answer = rig.ask(FIRST).tokens
        assert rig.save(seconds=0)["entries"] == 0
        monkeypatch.setattr(store_module, "_write_record", full)
        assert rig.save()["entries"] == 0
        assert files(store) == []
        assert rig.ask(FIRST).tokens == answer


def test_any_cut_or_changed_byte_is_a_miss_and_a_log_line(checkpoint, store, reference, capsys):
    saved_by(checkpoint(), store)
    (file,) = files(store)
    whole, dice = file.read_bytes(), random.Random(0)
    places = [0, 20, 30, 150, 500, len(whole) - 1, *(dice.randrange(len(whole)) for _ in range(4))]
    flipped = [whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :] for place in places]
    for content in [*flipped, *(whole[:place] for place in places)]:
        file.write_bytes(content)
        with Rig(checkpoint(), store=store) as rig:
            answer = rig.ask(LATER, 3)
            assert (answer.tokens, answer.last.cached_tokens) == (reference(checkpoint(), LATER, 3), 0)
            assert "discarding the saved prompt" in capsys.readouterr().out
            assert events(rig) == ["miss"]
        assert content not in [each.read_bytes() for each in files(store)]


def test_weights_that_changed_in_place_are_a_miss_even_with_the_same_size_and_date(tmp_path, store, reference, capsys):
    folder = tiny.build(tmp_path / "model")
    saved_by(folder, store)
    weights, other = folder / "model.safetensors", tiny.build(tmp_path / "other", seed=1)
    before = weights.stat()
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with Rig(folder, store=store) as rig:
        answer = rig.ask(LATER)
        assert (answer.tokens, answer.last.cached_tokens) == (reference(other, LATER), 0)
    assert "made with other model files" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["kind", "float32", "kv_bits", "draft_model", "version"])
def test_whatever_else_shapes_a_cache_is_part_of_its_key(change, checkpoint, store, monkeypatch):
    saved_by(checkpoint(), store)
    changes = {"kind": "vlm", "float32": True, "kv_bits": 8, "draft_model": str(checkpoint())}
    if change == "version":
        monkeypatch.setattr("mlx_lm.__version__", "99")
    with Rig(checkpoint(), store=store, **{name: changes[name] for name in changes.keys() & {change}}) as rig:
        assert rig.ask(LATER).last.cached_tokens == 0


def test_forget_empties_memory_and_disk_and_what_is_running_is_not_kept(checkpoint, store):
    with Rig(checkpoint(), store=store) as rig:
        assert rig.ask(FIRST).tokens
        rig.save()
        running = rig.ask(LATER, None)
        wait_for(lambda: running.so_far)
        rig.host.receive("forget")
        wait_for(lambda: not files(store))
        running.running.cancel()
        assert rig.ask(LATER).last.cached_tokens == 0


def test_a_prompt_too_large_for_the_cache_in_memory_is_kept_on_disk(checkpoint, store):
    with Rig(checkpoint(num_hidden_layers=8), store=store, prompt_cache_bytes=1000) as rig:
        assert rig.ask(prompt(300), 1).tokens
        assert rig.ask(prompt(300), 1).last.cached_tokens == 299


def test_an_answer_that_was_cancelled_just_before_the_save_is_saved(checkpoint, store):
    with Rig(checkpoint(), store=store) as rig:

        def stop_and_save(answer):
            if len(answer.events) == 4:
                answer.running.cancel()
                rig.host.receive("save", seconds=30)

        with rig.paused():
            rig.ask(FIRST, None, stop_and_save)
        assert wait_for(lambda: rig.said("saved"))[0]["entries"] == 1


def test_with_no_prompt_cache_nothing_is_written(checkpoint, store):
    assert saved_by(checkpoint(), store, prompt_cache_bytes=0)["entries"] == 0
    assert not store.exists()


@pytest.mark.parametrize("bound", [{"prompt_cache_size": 2}, {"prompt_cache_bytes": 300_000}], ids=str)
def test_the_cache_in_memory_keeps_the_most_recently_used_within_its_bounds(bound, checkpoint):
    a, b, c = (prompt(60, seed) for seed in (1, 2, 3))
    with Rig(checkpoint(), **bound) as rig:
        assert [rig.ask(tokens).last.cached_tokens for tokens in (a, b, a, c, a, b)] == [0, 0, 59, 0, 59, 0]
