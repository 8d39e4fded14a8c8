"""Two turns with a tool. It prints what `test_agents.py` checks."""

import json

from pydantic_ai import Agent

agent, history, turns = Agent("openai:m"), [], []


@agent.tool_plain
def weather(city: str) -> str:
    turns[-1]["cities"].append(city)
    return "[hello]"


for _ in range(2):
    turns.append({"cities": []})
    result = agent.run_sync("[call]", message_history=history)
    history = result.all_messages()
    turns[-1] |= {"text": result.output, "prompt_tokens": result.new_messages()[1].usage.input_tokens}
print(json.dumps(turns))
