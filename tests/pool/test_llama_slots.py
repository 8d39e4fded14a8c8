"""A real llama-server's conversation outlasts its eviction, and nothing that was saved can change an answer."""

import os
import shlex
import signal
import stat

import psutil
import pytest

from tests.bench.common import quick_command
from tests.support.gguf import smollm_gguf
from tests.support.router import Router, files_under, is_running, wait_for
from tests.support.tiny_gguf import write_gguf
from workers.contract import prompt_store

pytestmark = pytest.mark.slow

NOTES = " ".join(f"Shelf {number} holds {number * 7} books." for number in range(5))
QUESTION = [{"role": "user", "content": f"{NOTES} Tell me about shelf 3."}]


@pytest.fixture
def llama(program, tmp_path):
    """Makes an entry, by default for random weights in `tiny`. Like Ollama's files, that has no suffix."""
    tiny = write_gguf(tmp_path / "tiny")

    def entry(*flags, weights=None, **keys):
        own = ["--port", "${PORT}", "--slot-save-path", "${PROMPT_STORE}", "--ctx-size", "512", "--threads", "1"]
        own += ["--no-warmup", "--fit", "off"]
        return {"command": [program("llama-server"), *own, "--model", str(weights or tiny), *flags], **keys}

    return entry


def ask(router, messages=QUESTION):
    """The greedy text, and how many of the prompt's tokens were cached and how many not."""
    answer = router.ask("llama", messages=messages, temperature=0, max_tokens=6).raise_for_status().json()
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["message"]["content"], cached, answer["usage"]["prompt_tokens"] - cached


def saved(router):
    return files_under(router.folder, "*.prompt")


def unload_and_wait_for_the_entry(router):
    router.unload("llama").raise_for_status()
    (entry,) = wait_for(lambda: saved(router))
    return entry


def test_the_turn_after_a_swap_is_as_cached_and_the_same_as_without_one(router, llama):
    models = {
        "llama": llama("--api-key", "secret", weights=smollm_gguf(), api_key="secret"),
        "other": {"command": quick_command("other")},
    }
    router.start(max_resident_models=1, models=models)
    reply = {"role": "assistant", "content": ask(router)[0]}
    next_turn = [*QUESTION, reply, {"role": "user", "content": "And shelf 4?"}]
    without_eviction = ask(router, next_turn)
    router.unload("llama", force="true")
    assert (ask(router)[1], saved(router)) == (0, [])
    router.ask("other")
    assert ask(router, next_turn) == without_eviction
    assert without_eviction[1] > 70
    assert "evicted llama (capacity): idle" in router.log and "saved 1 prompt (" in router.log
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in saved(router)] == [0o600]


def test_a_slot_that_was_only_restored_is_not_written_again(router, llama):
    router.start(models={"llama": llama()})
    ask(router)
    before = unload_and_wait_for_the_entry(router).stat()
    router.load("llama")
    router.unload("llama")
    assert [(each.stat().st_ino, each.stat().st_ctime_ns) for each in saved(router)] == [
        (before.st_ino, before.st_ctime_ns)
    ]
    assert ask(router)[2] == 1


def test_a_damaged_or_cut_entry_is_a_miss_with_the_right_answer(router, llama):
    router.start(models={"llama": llama()})
    right = ask(router)
    for count, damage in enumerate((lambda data: data[:-4000] + bytes(4000), lambda data: data[: len(data) // 2]), 1):
        entry = unload_and_wait_for_the_entry(router)
        entry.write_bytes(damage(entry.read_bytes()))
        assert ask(router) == right
        assert router.log.count("is damaged, and has been deleted") == count


def test_other_weights_at_the_same_path_are_a_miss_even_with_the_same_size_and_date(router, llama, tmp_path):
    weights = tmp_path / "tiny"
    router.start(models={"llama": llama()})
    ask(router)
    unload_and_wait_for_the_entry(router)
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(1000))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(router)[1] == 0
    assert "are from other weights or settings" in router.log


def test_a_setting_that_only_a_wrapper_script_knows_is_part_of_the_key(router, llama):
    command = llama()["command"]
    (router.folder / "serve.sh").touch()
    router.start(models={"llama": {"command": ["sh", "serve.sh", *command[1:]]}})
    cached = []
    for flags in ("", "", "--rope-freq-base 5000"):
        (router.folder / "serve.sh").write_text(f'{shlex.quote(command[0])} "$@" {flags}')
        cached.append(ask(router)[1] > 0)
        router.unload("llama")
    assert cached == [False, True, False]


def test_a_server_that_dies_or_hangs_at_its_save_leaves_no_entry_and_is_still_stopped(router, llama, threads):
    router.start(models={"llama": llama(stop_timeout=1)})
    right = ask(router)
    for fate in ("hangs", "dies"):
        server = psutil.Process(router.model("llama")["pid"])
        server.suspend()
        unloading = threads.submit(router.unload, "llama")
        if fate == "dies":
            router.wait_until("llama", state="stopping")
            server.kill()
        assert (unloading.result().status_code, is_running(server.pid)) == (204, False)
        assert not [*saved(router), *files_under(router.folder, "*.partial")]
        assert ask(router) == right


def test_forget_takes_the_files_and_what_the_server_would_save_next(router, llama):
    router.start(models={"llama": llama()})
    ask(router)
    unload_and_wait_for_the_entry(router)
    ask(router)
    router.client.delete("/api/prompts", params={"model": "llama"}).raise_for_status()
    router.unload("llama")
    assert (ask(router)[1], saved(router)) == (0, [])


@pytest.mark.parametrize("setting", [{"prompt_store": False}, {"prompt_store_size": "10KB"}], ids=["off", "too small"])
def test_with_saving_off_or_no_room_the_server_still_runs_and_nothing_is_kept(router, llama, setting):
    router.start(models={"llama": llama()}, **setting)
    ask(router)
    router.unload("llama")
    assert not [*saved(router), *files_under(router.folder, "*.partial")]


def test_saved_prompts_go_with_the_router_after_kill_9_and_at_the_next_start_after_a_power_cut(router, llama, tmp_path):
    router.start(models={"llama": llama()})
    with Router(tmp_path / "second") as second:
        second.start(env={"MLX_SWAP_STATE_DIR": router.env["MLX_SWAP_STATE_DIR"]}, models={"llama": llama()})
        ask(second)
        second.unload("llama")
        (kept,) = wait_for(lambda: saved(router))
        ask(router)
        router.unload("llama")
        wait_for(lambda: len(saved(router)) == 2)
        router.process.kill()
        wait_for(lambda: saved(router) == [kept])
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in second.tree():
                process.send_signal(number)
        second.process.wait()
    assert saved(router) == [kept]
    router.start()
    wait_for(lambda: not saved(router))


def test_a_named_folder_keeps_the_conversation_over_a_restart(router, llama):
    router.start(prompt_store_dir="kept", models={"llama": llama()})
    text = ask(router)[0]
    router.process.terminate()
    assert router.process.wait(60) == 0
    router.start()
    assert ask(router)[::2] == (text, 1)
    assert saved(router)[0].is_relative_to(router.folder / "kept" / prompt_store.VERSION)
