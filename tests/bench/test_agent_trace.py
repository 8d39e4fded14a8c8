import pytest

from tests.bench import agent_script, agent_trace
from tests.support import families


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "dialect"),
    [
        ("qwen3", "chat", "ollama"),
        ("gemma4", "chat", "responses"),
        ("qwen3_5", "vlm", "messages"),
        ("qwen3_5", "chat", "chat"),
        ("gpt_oss", "chat", "chat"),
    ],
)
def test_an_agents_session_is_read_once_and_stored_once_and_answered_as_without_a_cache(router, family, kind, dialect):
    model = families.build(router.folder / family, family)
    trace = agent_trace.run(router, model, list(agent_script.session(agent_script.SHORT)), kind, dialect)
    assert not list(trace.misses()), "\n".join(map(str, [*trace.steps, trace]))
