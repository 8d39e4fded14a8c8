// Two turns with a tool, whole and then streamed. It prints what `test_agents.py` checks.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

for (const run of [generateText, streamText]) {
  const messages = [];
  const turns = [];
  for (const _ of [1, 2]) {
    const cities = [];
    const execute = ({ city }) => (cities.push(city), "[hello]");
    const weather = tool({ inputSchema: z.object({ city: z.string() }), execute });
    messages.push({ role: "user", content: "[call]" });
    const result = await run({ model: openai("m"), messages, tools: { weather }, stopWhen: stepCountIs(3) });
    const steps = await result.steps;
    messages.push(...(await result.responseMessages));
    turns.push({ cities, text: await result.text, prompt_tokens: steps[0].usage.inputTokens });
  }
  console.log(JSON.stringify(turns));
}
