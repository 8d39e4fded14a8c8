"""`run`, `launch`, `forget` and `unload --all`."""

import json
import os
import re
import shlex
import subprocess
import sys
import wave

import psutil
import pytest

from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.hub import fake_model, write_files
from tests.support.main_job import SOPRANO_SECONDS, models
from tests.support.router import MLX_SWAP, clean_environment, is_running, wait_for

pytestmark = pytest.mark.slow

# Streams back the conversation that it was sent, with an escape sequence at its end.
ECHO = """
import json, sys
from aiohttp import web

async def answer(request):
    if request.path == "/health":
        return web.Response()
    said = [message["content"] for message in (await request.json())["messages"]]
    if said[-1] == "refuse":
        return web.Response(status=500, text="no luck")
    texts = ["heard ", json.dumps(said, ensure_ascii=False), "\\x1b[2J"]
    events = [json.dumps({"choices": [{"delta": {"content": text}}]}) for text in texts]
    events += ["junk"] if "garble" in said else [] if "cut" in said else ["[DONE]"]
    return web.Response(text="".join(f"data: {event}\\n\\n" for event in events), content_type="text/event-stream")

app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
"""
ECHO_MODELS = {"echo": {"command": [sys.executable, "-c", ECHO, "${PORT}"]}}


def pipe(cli, data, *arguments):
    process = cli.start(*arguments, stdin=subprocess.PIPE)
    stdout, stderr = process.communicate(data, timeout=120)
    return process.returncode, stdout, stderr


def test_a_prompt_a_pipe_or_both_get_one_answer_as_it_was_written(router, cli):
    router.start(models=ECHO_MODELS)
    run = ("run", "echo", "--url", router.url)
    assert cli(*run, "two", "words").stdout == 'heard ["two words"]\x1b[2J\n'
    assert pipe(cli, "\ufeffpiped é\n", *run)[1].startswith('heard ["piped é"]')
    assert pipe(cli, "piped", *run, "Sum up:")[1].startswith('heard ["Sum up:\\n\\npiped"]')
    assert "Give some text" in cli(*run, status=1).stderr
    assert "broke off" in cli(*run, "cut", status=1).stderr
    assert "Did you mean 'echo'?" in cli("run", "eho", "hi", "--url", router.url, status=1).stderr


def test_odd_pipes_and_odd_answers_end_without_a_traceback(router, cli, tmp_path):
    router.start(models=ECHO_MODELS)
    run = ("run", "echo", "--url", router.url)
    for encoding, expected in (("utf-8-sig", 'heard ["é 🙂"]'), ("utf-16", "Standard input is not UTF-8")):
        (tmp_path / "notes").write_text("é 🙂", encoding)
        with (tmp_path / "notes").open() as notes:
            assert "".join(cli.start(*run, stdin=notes).communicate()).startswith(expected)
    assert cli.start(*run, "hi", preexec_fn=lambda: os.close(0)).communicate()[0].startswith('heard ["hi"]')
    unread = cli.start(*run, "hi")
    unread.stdout.close()
    assert unread.stderr.read() == ""
    assert "answered 500: no luck" in cli(*run, "refuse", status=1).stderr
    assert "no part of an answer: junk" in cli(*run, "garble", status=1).stderr


def test_a_router_of_its_own_takes_what_list_shows_and_a_relative_path(cli, hub, tmp_path):
    for folder in (".lmstudio/models/studio/own", "my 100% [é]"):
        write_files(tmp_path / folder, fake_model() | {"config.json": b'{"model_type": "novel"}'})
    write_files(tmp_path, {".config/mlx-swap/registry.yaml": b"spare_workers: 0\nmodels: {}"})
    for name in ("own", "my 100% [é]"):
        env = hub.env | {"HOME": str(tmp_path), "XDG_CONFIG_HOME": ""}
        assert "its architecture, 'novel'" in cli("run", name, "hi", env=env, status=1).stderr
    assert not hub.requests


def test_with_no_router_it_starts_one_that_goes_with_it_even_after_a_kill(router, cli, closed_port):
    router.write(models=ECHO_MODELS, api_keys=["secret"], spare_workers=0)
    run = ("run", "echo", "--config", router.registry_path)
    assert "No router is running" in cli(*run, "hi", "--url", f"127.0.0.1:{closed_port}", status=1).stderr
    assert cli(*run, "hi").stdout.startswith('heard ["hi"]')

    waiting = cli.start(*run, stdin=subprocess.PIPE)
    family = psutil.Process(waiting.pid).children
    wait_for(lambda: len(family(recursive=True)) >= 3)  # the router, its guard and the worker
    started = family(recursive=True)
    waiting.kill()
    wait_for(lambda: not any(is_running(each.pid) for each in started))

    router.registry_path.write_text("idle_tll: 1\n")
    assert "idle_ttl" in cli(*run, "hi", status=1).stderr


def test_a_conversation_in_a_real_terminal(router, program, tmp_path):
    router.start(models=ECHO_MODELS)
    tmux = [program("tmux"), "-f", os.devnull, "-L", f"mlx-swap-test-{os.getpid()}"]
    command = f"trap : INT; {shlex.join([MLX_SWAP, 'run', 'echo', '--url', router.url])}; echo ended $?; exec cat"
    subprocess.run([*tmux, "new-session", "-d", "-x", "200", "-y", "50", command], env=clean_environment(), check=True)

    def type_until(ending, *keys):
        subprocess.run([*tmux, "send-keys", *keys], check=True)
        screen = [*tmux, "capture-pane", "-p"]
        wait_for(lambda: re.search(rf"{ending}\s*$", subprocess.check_output(screen, text=True)))

    try:
        type_until(">>>", "")
        type_until(r'heard \["one"]\\x1b\[2J\s+>>>', "one", "Enter")
        type_until(r'heard \["one", "heard .*, "two"].*\s+>>>', "twx", "BSpace", "o", "Enter")
        type_until("oops", "oops")
        type_until(r"oops.*\s+>>>", "C-c")
        type_until(r'heard \["a\\nb"].*\s+>>>', "/clear", "Enter", '"""a', "Enter", 'b"""', "Enter")
        type_until(r"between .*\s+>>>", "/help", "Enter")
        type_until(r"no luck\s+>>>", "refuse", "Enter")
        subprocess.run([*tmux, "set-buffer", "/clear\nc\n\n  d\n", ";", "paste-buffer", "-p"], check=True)
        type_until(r'heard \["c\\n\\n  d"].*\s+>>>', "")
        type_until("ended 0", "C-d")
    finally:
        subprocess.run([*tmux, "kill-server"])


def test_real_models_chat_hear_and_speak(router, cli, tmp_path):
    router.start(models=models(router.folder))
    url = ("--url", router.url)
    assert "Paris" in cli("run", "chat", "What is the capital of France?", *url).stdout
    assert cli("run", "whisper-1", CLIP, *url).stdout.lower().split()[:3] == CLIP_WORDS.split()[:3]
    assert "nothing.wav" in cli("run", "whisper", "nothing.wav", *url, status=1).stderr
    cli("run", "voice", "Hello.", "--output", tmp_path / "out.wav", *url)
    with wave.open(str(tmp_path / "out.wav")) as audio:
        assert audio.getnframes() / audio.getframerate() == pytest.approx(SOPRANO_SECONDS, abs=0.01)

    cli("unload", "--all", *url)
    assert "deleted 0 " not in cli("forget", "chat", *url).stdout
    assert "deleted 0 " in cli("forget", *url).stdout


def test_unload_all_ends_every_worker(router, cli):
    router.start(models={name: router.standin(name) for name in "abc"})
    pids = [router.ask(name).json()["pid"] for name in "ab"]
    assert cli("unload", "--all", "--url", router.url).stdout.count("unloaded ") == 2
    assert not any(map(is_running, pids))
    assert cli("unload", "--all", "--url", router.url).stdout == "No model is loaded.\n"
    cli("unload", status=2)
    cli("unload", "a", "--all", status=2)


@pytest.fixture
def agents(tmp_path):
    """Programs of the agents' names, which print what they were given."""
    (folder := tmp_path / "agents").mkdir()
    (home := tmp_path / "home").mkdir()
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(3)"
    for name in ("claude", "codex"):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
        (folder / name).chmod(0o755)
    yield {"PATH": str(folder), "HOME": str(home)}
    assert not list(home.iterdir())


def test_an_agent_gets_the_model_and_its_real_context_length_and_no_key_in_its_arguments(router, cli, agents):
    router.start(models=models(router.folder), api_keys=["secret"], key="secret", spare_workers=0)
    given = ("--model", "chat", "--url", router.url, "--api-key", "secret", "--", "-p", "hello there")
    result = cli("launch", "claude", *given, env=agents, status=3)
    arguments, variables = json.loads(result.stdout)
    assert arguments[-2:] == ["-p", "hello there"] and "secret" not in str(arguments)
    assert (variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]) == (router.url, "secret")
    assert (variables["CLAUDE_CODE_SUBAGENT_MODEL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("chat", "8192")
    assert "8,192 tokens" in result.stderr

    arguments, variables = json.loads(cli("launch", "codex", *given, env=agents, status=3).stdout)
    assert {"model_context_window=8192", f'model_providers.mlx-swap.base_url="{router.url}/v1"'} <= set(arguments)
    assert variables["MLX_SWAP_API_KEY"] == "secret" and "secret" not in str(arguments)
    assert router.model("chat")["state"] == "unloaded"

    assert "npm install" in cli("launch", "codex", *given, env={"PATH": "/nowhere"}, status=1).stderr
    assert "needs a chat model" in cli("launch", "codex", "--model", "whisper", *given[2:], env=agents, status=1).stderr


def test_an_agent_is_not_given_a_guess_at_the_context_length(router, cli, agents):
    router.start(models={"a": router.standin("a")})
    launch = ("launch", "codex", "--model", "a", "--url", router.url)
    assert "--context-length" in cli(*launch, env=agents, status=1).stderr
    assert "model_context_window=64000" in cli(*launch, "--context-length", 64_000, env=agents, status=3).stdout
