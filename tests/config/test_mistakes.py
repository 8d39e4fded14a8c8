"""Each mistake is reported with its file, line and key, and with what to do."""

import pytest

from router.config import ConfigError

A = "models:\n  a:\n    model: a/b\n"
COMMAND = "models:\n  a:\n    command: "
MISTAKES = [
    (A + "    pined: true", "4: models.a.pined", "Did you mean 'pinned'?"),
    (A + "    ttl: 5", "4: models.a.ttl", "Did you mean 'idle_ttl'?"),
    (A + "    port: 1", "4: models.a.port", "belongs at the top"),
    (A + "pinned: true", "4: pinned", "belongs under a model"),
    (A + "  pinned: true", "4: models.pinned", "indented like a model's name"),
    (A + "b:\n  model: a/c", "4: b", "indent it under `models:`"),
    (A + "    kind: chta", "4: models.a.kind", "Did you mean 'chat'?"),
    (A + "  a:\n    model: a/c", "4: models.a", "duplicate key; it is also on line 2"),
    (A + "    url: http://h", "2: models.a", "but has model and url"),
    (A + "  b:\n    model: a/c\n    aliases: [a]", "6: models.b.aliases", "already the name of a model"),
    (A + "    aliases: [x]\n  b: {model: a/c, aliases: [x]}", "5: models.b.aliases", "already an alias of 'a'"),
    (A + "    aliases: ['']", "4: models.a.aliases", "not blank"),
    (A + "    revision: ${UNSET}", "4: models.a.revision", "variable UNSET is not set"),
    (A + "    revision: ${UNSET:-main}", "4: models.a.revision", "only the plain form ${UNSET}"),
    (A + '    revision: "\\0"', "4: models.a.revision", "backslash"),
    (A + "    health_path: /up", "4: models.a.health_path", "does nothing for a model that has `model`"),
    (A + "    memory: 2GB\n    memory_limit: 1GB", "5: models.a.memory_limit", "below the model's own"),
    (A + "    options: {openblas: never}", "4: models.a.options", "openblas must be true or false"),
    (A + "    env: [A=1]", "4: models.a.env", "expected `key: value`"),
    (A + "    pinned: maybe", "4: models.a.pinned", "expected true or false"),
    (A + "\tpinned: true", "4", "has a tab"),
    (A + "    aliases: [${X}]", "4", "put quotes around"),
    (A + "default_models: {chat: aa}", "4: default_models.chat", "Did you mean 'a'?"),
    (A + "    pinned: true\n  b: {model: a/c, pinned: true}\nmax_resident_models: 1", "6: max_resident", "pin fewer"),
    (COMMAND + "serve --port 8080", "3: models.a.command", "--port ${PORT}"),
    (COMMAND + "cd x && serve ${PORT}", "3: models.a.command", "no shell"),
    (COMMAND + "serve 'open ${PORT}", "3: models.a.command", "no closing quotation"),
    (COMMAND + "serve ${PORT}\n    apis: [chat, respones]", "4: models.a.apis", "Did you mean 'responses'?"),
    (A + "    apis: [chat]", "4: models.a.apis", "does nothing"),
    (A + "    priority: urgent", "4: models.a.priority", "not one of high, normal, low"),
    (A + "    aliases: {b: {priority: urgent}}", "4: models.a.aliases", "the priority of 'b'"),
    (A + "    revision: ${PROMPT_STORE}", "4: models.a.revision", "PROMPT_STORE is not set"),
    (
        A + "api_keys:\n  - {key: secret, models: [aa]}",
        "5: api_keys.models",
        "has this name. Did you mean 'a'?",
    ),
    ("api_keys:\n  - key: secret\n    models:\n", "2: api_keys", "no model is given"),
    ("api_keys:\n  - {key: k, secret: bob}", "2: api_keys", "takes only key, name, priority, models"),
    ("api_keys:\n  - {name: bob}", "2: api_keys.key", "this is required"),
    ("api_keys:\n  - {key: secret, name: secret}", "2: api_keys.name", "must not be the key"),
    ("api_keys:\n  - secret\n  - {key: secret, priority: low}", "3: api_keys", "also listed above"),
    ("wyoming_port: 8000", "1: wyoming_port", "must differ"),
    ("wyoming_port: yes", "1: wyoming_port", "expected a port"),
    ("prefetch: always", "1: prefetch", "not one of free, swap, off"),
    ("discover: {a: b}", "1: discover", "a list of folders"),
    ("models:\n  a: {url: 'http://:secret@host'}", "2: models.a.url", "any key in api_key"),
    ("models:\n  a: {url: 'http://host', api_key: 'a secret'}", "2: models.a.api_key", "without spaces"),
    ("models:\n  a: {model: 'https://example.org/a/b'}", "2: models.a.model", "like owner/name"),
    ("models:\n  - model: a/b", "1: models", "expected `key: value`"),
    ("models:\n", "1: models", "no model is indented"),
    ("api_keys:\n", "1: api_keys", "no key is given"),
    ("api_keys: [a secret]", "1: api_keys", "without spaces"),
    ("host: 0.0.0.0", "1: host", "Set api_keys"),
    ("port: 70000", "1: port", "65535"),
    ("memory_budget: 8", "1: memory_budget", "not a size"),
    ("memory_budget: 1,5GB", "1: memory_budget", "not a size"),
    ("memory_budget: " + "9" * 305 + "TB", "1: memory_budget", "not a size"),
    ("idle_ttl: -1", "1: idle_ttl", "not a duration"),
    ("idle_ttl: 1:30", "1: idle_ttl", "not a duration"),
    ("idle_ttl: 2 months", "1: idle_ttl", "not a duration"),
    ("host: \u201clocalhost\u201d", "1: host", "curly quotes"),
    ("```yaml\nport: 1\n```", "1", "Markdown fence"),
    ("port: 1\n# caf\xe9".encode("latin-1"), "2", "Save the file as UTF-8"),
    ("a: &a [*a]", "1: a", "refer to itself"),
]


@pytest.mark.parametrize(("text", "place", "advice"), MISTAKES, ids=[advice for *_, advice in MISTAKES])
def test_a_mistake_is_placed_and_explained(read, text, place, advice):
    with pytest.raises(ConfigError) as caught:
        read(text)
    [message] = str(caught.value).splitlines()
    assert message.startswith(f"registry.yaml:{place}") and advice in message
    assert "secret" not in message


@pytest.mark.parametrize(
    ("sources", "origin"),
    [
        ({"environ": {"MLX_AUDIO_MODEL_IDLE_TTL_SECONDS": "soon"}}, "MLX_AUDIO_MODEL_IDLE_TTL_SECONDS"),
        ({"environ": {"MLX_SWAP_IDLE_TTL": "soon"}}, "MLX_SWAP_IDLE_TTL"),
        ({"flags": {"idle_ttl": "soon"}}, "--model-idle-ttl-seconds"),
    ],
)
def test_a_mistake_outside_the_file_names_its_variable_or_flag(read, sources, origin):
    with pytest.raises(ConfigError, match=f"^{origin}: idle_ttl: this is not a duration"):
        read("idle_ttl: 5", **sources)


def test_a_blank_variable_is_told_how_to_be_empty(read):
    with pytest.raises(ConfigError, match=r'registry.yaml:5: models.a.env.THREADS: this is blank.*write ""'):
        read("models:\n  a:\n    model: a/b\n    env:\n      THREADS:\n")
