"""The prompts whose log probabilities were recorded from transformers, on SmolLM2 in float32.

To record them again, run `python tests/workers/text/recorded.py FOLDER` where PyTorch is installed, with the model's
folder.
"""

import json
import sys
from pathlib import Path

FILE = Path(__file__).with_name("recorded_scores.json")
PROMPTS = [
    "The capital of France is Paris.",
    "  naïve 東京 🙂\n\ndef add(a, b):\n    return a + b",
    # Longer than a step, so that scores cross from one step to the next.
    " ".join(f"In {1900 + 7 * at} the harbour had {at * at} cranes." for at in range(11)),
]


def record(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for prompt in PROMPTS:
        tokens = tokenizer.encode(prompt)
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        own = [round(logprobs[at, token].item(), 5) for at, token in enumerate(tokens[1:])]
        rows.append({"tokens": tokens, "own": own, "best": [round(each, 5) for each in logprobs.amax(-1).tolist()]})
    FILE.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    record(sys.argv[1])
