"""Two turns with a tool. It prints what `test_agents.py` checks."""

import json

from agents import Agent, Runner, function_tool

history, turns = [], []


@function_tool
def weather(city: str) -> str:
    turns[-1]["cities"].append(city)
    return "[hello]"


agent = Agent(name="forecaster", model="m", tools=[weather])
for _ in range(2):
    turns.append({"cities": []})
    result = Runner.run_sync(agent, [*history, {"role": "user", "content": "[call]"}])
    history = result.to_input_list()
    turns[-1] |= {"text": result.final_output, "prompt_tokens": result.raw_responses[0].usage.input_tokens}
print(json.dumps(turns))
