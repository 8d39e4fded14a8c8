"""A tiny Llama checkpoint that says what a test needs, through the backends' real model code.

Its one layer is all zeros, so each token follows from the one before it alone. A prompt that ends in a cue gets that
cue's script.
"""

import itertools
import json
import string

import mlx.core as mx
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

END = "[END]"
SCRIPTS = {
    "[hello]": ["Hello", " there", ", friend", "!!", END],
    "[think]": ["<think>", "Hmm, there", "</think>", "Done", " there too", END],
    "[call]": [
        "<tool_call>",
        '{"name": "weather", "arguments": {"city": "Paris"}}',
        "</tool_call>",
        "\n<tool_call>",
        '{"name": "weather", "arguments": {"city": "Rome"}}',
        "\n</tool_call>",
        END,
    ],
    "[garble]": ["<tool_call>\n", "{not json", "</tool_call>\n", END],
    "[forever]": [" la", " la"],
    "[emoji]": ["<0xF0>", "<0x9F>", "<0x99>", "<0x82>", END],
    "[ponder]": ["<think>\n", " so", " so"],
    "[channels]": [
        "<|channel|>analysis<|message|>",
        "Rain?",
        "<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        '{"city": "Oslo"}',
        "<|call|>",
        "unreached",
    ],
    "<|fim_middle|>": ["return 1", "<|fim_prefix|>", "unreached"],
}
HELLO = "Hello there, friend!!"
# After "[dice]", each token is one of these. The first is a little more likely than the rest.
DICE = ["d0 ", "d1 ", "d2 ", "d3 "]

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]

# A format of tool calls is known by the words in the template.
TEMPLATE = (
    "{# <tool_call> tool_call.name </think> #}"
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'robot' or message.content == 'reject' %}{{ raise_exception('no robots') }}{% endif %}"
    # The note that shows a schema would hide the cue before it.
    "{{ (message.content | string).split('\\n\\nGive your final answer')[0] }}{% endfor %}"
)

PIECES = list(dict.fromkeys([END, *string.printable, *SCRIPTS, *itertools.chain(*SCRIPTS.values()), "[dice]", *DICE]))
PIECES += ["<|fim_suffix|>"]
IDS = {piece: index for index, piece in enumerate(PIECES)}
WIDTH = 192  # also the number of outputs, which as in many real models is more than there are tokens


def build(folder, *, template=TEMPLATE, decoder=None, tokenizer_config=None, added=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel(IDS, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\[[a-z]+\]|</?think>|[\s\S]"), "isolated")
    tokenizer.decoder = decoder or decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | (tokenizer_config or {})))
    shape = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-6,
        "vocab_size": WIDTH,
        "max_position_embeddings": 1_000_000,
        "tie_word_embeddings": False,
        "eos_token_id": IDS[END],
    }
    (folder / "config.json").write_text(json.dumps(shape | config))
    mx.save_safetensors(str(folder / "model.safetensors"), _weights())
    return folder


def _weights():
    head = mx.zeros((WIDTH, WIDTH))
    head[IDS[END], :] = 1.0
    for cue, script in SCRIPTS.items():
        for before, after in itertools.pairwise([cue, *script]):
            head[IDS[after], IDS[before]] = 3.0
    for before, after in itertools.product(["[dice]", *DICE], DICE):
        head[IDS[after], IDS[before]] = 3.02 if after == DICE[0] else 3.0
    layer = {f"self_attn.{name}_proj": mx.zeros((WIDTH, WIDTH)) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": mx.zeros((32, WIDTH)) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": mx.zeros((WIDTH, 32))}
    layer |= {name: mx.ones(WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
    weights = {f"model.layers.0.{name}": array for name, array in layer.items()}
    weights |= {"model.embed_tokens": mx.eye(WIDTH), "model.norm": mx.ones(WIDTH), "lm_head": head}
    return {f"{name}.weight": array for name, array in weights.items()}
