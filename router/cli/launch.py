"""`mlx-swap launch`. It sets the agent up by arguments and environment alone, and writes no file."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.client import ClientError
from router.cli.control import choose
from router.cli.private_router import reach
from router.cli.terminal import fail, failing_on, say

# An agent's own instructions and tools take over half of this.
SMALL_CONTEXT = 32_000
NO_KEY = "none"  # both agents want one, even where the router doesn't


class AgentName(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"


@dataclass(frozen=True)
class AgentTarget:
    url: str
    key: str
    model: str
    context_length: int


Setup = tuple[list[str], dict[str, str]]  # arguments, and environment variables


def _claude(to: AgentTarget) -> Setup:
    roles = ("MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_HAIKU_MODEL", "SMALL_FAST_MODEL")
    variables = {f"ANTHROPIC_{role}": to.model for role in roles} | {
        "ANTHROPIC_BASE_URL": to.url,
        "CLAUDE_CODE_SUBAGENT_MODEL": to.model,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it varies, which would defeat the prompt cache
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.context_length),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"), "0"),
    }
    # The `env` of a user's settings file outranks the environment, and --settings outranks that file. The key is left
    # out of the arguments, which other users can see.
    arguments = ["--model", to.model, "--settings", json.dumps({"env": variables})]
    return arguments, variables | {"ANTHROPIC_AUTH_TOKEN": to.key, "ANTHROPIC_API_KEY": ""}


def _codex(to: AgentTarget) -> Setup:
    provider = {"name": "mlx-swap", "base_url": f"{to.url}/v1", "wire_api": "responses", "env_key": "MLX_SWAP_API_KEY"}
    settings = {
        "model": to.model,
        "model_provider": "mlx-swap",
        "model_context_window": to.context_length,
        **{f"model_providers.mlx-swap.{name}": value for name, value in provider.items()},
    }
    # A value is read as TOML, whose strings and integers are written as JSON's are.
    pairs = (("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in settings.items())
    return [word for pair in pairs for word in pair], {"MLX_SWAP_API_KEY": to.key}


_AGENTS: dict[AgentName, tuple[Callable[[AgentTarget], Setup], str]] = {
    AgentName.CLAUDE: (_claude, "@anthropic-ai/claude-code"),
    AgentName.CODEX: (_codex, "@openai/codex"),
}


def launch(
    agent: Annotated[AgentName, Argument(help="Claude Code or Codex.")],
    model: Annotated[str, Option("--model", metavar="NAME", help="The model that the agent is to use.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGUMENT...]", help="Passed to the agent.")] = None,
    context_length: Annotated[
        int | None, Option(metavar="TOKENS", min=1, help="For a model whose files don't tell it.")
    ] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryOrDefault = None,
) -> None:
    """Run a coding agent against a model.

    If no router is running, one is started for the while.
    """
    set_up, package = _AGENTS[agent]
    if not (program := shutil.which(agent)):
        fail(f"`{agent}` is not on PATH. Install it with: npm install --global {package}")
    with failing_on(ClientError, OSError), reach(url, api_key, config, model) as client:
        model, card = choose(client, model, "kind" if context_length else "context_length")
        if card.get("kind") not in (None, "chat", "vlm"):
            fail(f"{model!r} is of kind {card['kind']}, and an agent needs a chat model.")
        if not (tokens := context_length or card.get("context_length")):
            fail(f"The router can't tell the context length of {model!r}. Give it with --context-length.")
        if tokens < SMALL_CONTEXT:
            say(f"{model} holds {tokens:,} tokens, which may be too few for {agent}'s own instructions.", err=True)
        own, variables = set_up(AgentTarget(client.url, client.key or NO_KEY, model, tokens))
        status = _run([program, *own, *(arguments or ())], variables)
    raise typer.Exit(status)


def _run(command: list[str], variables: dict[str, str]) -> int:
    process = subprocess.Popen(command, env=os.environ | variables)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the agent too, which decides what it means
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    return status if status >= 0 else 128 - status
