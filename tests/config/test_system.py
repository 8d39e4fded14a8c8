"""The `system` key, on an entry and on an alias."""

import pytest

from router.models.names import Names

REGISTRY = """
models:
  chat:
    model: org/chat
    system: |
      Be brief.
        Use ${name:-x} as it is.
    defaults: {seed: 1}
    aliases:
      plain:
      pirate: {system: Talk like a pirate., temperature: 1}
      numeric: {system: 3.10}
      without: {system: null}
      empty: {system: ""}
  other: {model: org/other, defaults: {system: From the defaults.}}
"""


@pytest.mark.parametrize(
    ("name", "system", "defaults"),
    [
        ("chat", "Be brief.\n  Use ${name:-x} as it is.\n", {"seed": 1}),
        ("plain", "Be brief.\n  Use ${name:-x} as it is.\n", {"seed": 1}),
        ("pirate", "Talk like a pirate.", {"seed": 1, "temperature": 1}),
        ("numeric", "3.10", {"seed": 1}),
        ("without", None, {"seed": 1}),
        ("empty", None, {"seed": 1}),
        ("other", "From the defaults.", {}),
    ],
)
def test_a_name_has_its_own_system_prompt_or_else_its_entrys(read, name, system, defaults):
    target = Names(read(REGISTRY)).resolve(name)
    assert (target.system, target.defaults) == (system, defaults)


def test_a_system_prompt_is_no_reason_for_another_worker(read):
    texts = ("models: {chat: {model: org/chat}}", REGISTRY, REGISTRY.replace("brief", "kind"))
    models = [read(text).models["chat"] for text in texts]
    assert len({(model.identity, model.revision) for model in models}) == 1
