"""Agent libraries on their default settings, against a real worker whose checkpoint has scripted answers.

Each is installed apart, at the versions in `agents/`, so that the project's environment has none of their dependencies.
"""

import json
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.router import Router
from tests.workers.chat import scripted
from tests.workers.chat.scripted import HELLO

pytestmark = pytest.mark.slow

AGENTS = Path(__file__).with_name("agents")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = {"model": str(scripted.build(folder / "model")), "kind": "chat", "options": {"temp": 0}}
    with Router(folder) as router:
        yield router.start(models={"m": model}, spare_workers=0)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("python"), with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "-r", AGENTS / "requirements.txt"]
    subprocess.run([folder / "bin/python", *install], check=True)
    return folder / "bin/python"


def conversations(router, *command):
    settings = {"OPENAI_BASE_URL": f"{router.url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    env = os.environ | settings | {"NO_PROXY": "127.0.0.1"}
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout
    return [json.loads(line) for line in output.splitlines()]


def check(turns):
    assert [(sorted(turn["cities"]), turn["text"]) for turn in turns] == [(["Paris", "Rome"], HELLO)] * 2
    # A cue is one token, and so is each letter. The second prompt adds the calls, as text since the template shows
    # none, their two results, the answer and the new question.
    calls = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Paris", "Rome")]
    written = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    assert turns[1]["prompt_tokens"] == turns[0]["prompt_tokens"] + len(written) + 2 + len(HELLO) + 1


def test_the_vercel_ai_sdk_completes_two_turns_with_a_tool(served, program, tmp_path):
    shutil.copytree(AGENTS, tmp_path, dirs_exist_ok=True)
    install = [program("npm"), "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(install, cwd=tmp_path, check=True)
    whole, streamed = conversations(served, program("node"), tmp_path / "with_vercel_ai.js")
    check(whole)
    check(streamed)


@pytest.mark.parametrize("library", ["pydantic_ai", "openai_agents"])
def test_a_python_library_completes_two_turns_with_a_tool(served, python, library):
    (turns,) = conversations(served, python, AGENTS / f"with_{library}.py")
    check(turns)
