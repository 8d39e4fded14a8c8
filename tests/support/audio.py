"""A spoken clip, and tiny generated checkpoints that run mlx-audio's real model code."""

import json
import string
from pathlib import Path

# Synthesised with Piper's en_US-ljspeech-medium voice, which was trained on the public-domain LJ Speech data set.
CLIP = Path(__file__).parents[1] / "data" / "clip.wav"
CLIP_WORDS = "the weather is nice today so we will walk to the park"

SOPRANO_RATE = 32_000
SOPRANO_SAMPLES_PER_LINE = 16_384


def words(text):
    """`text` in the form of CLIP_WORDS."""
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def tiny_soprano(folder):
    """A text-to-speech model that gives SOPRANO_SAMPLES_PER_LINE samples of noise for each line of its input."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_audio.tts.models.soprano import Model, ModelConfig
    from tokenizers import Tokenizer, models

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "soprano",
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rms_norm_eps": 1e-6,
        "vocab_size": 64,
        "max_position_embeddings": 2048,
        "rope_theta": 10000,
        "tie_word_embeddings": False,
        "sample_rate": SOPRANO_RATE,
    }
    (folder / "config.json").write_text(json.dumps(config))

    special = ["[STOP]", "[TEXT]", "[START]", "[UNK]"]
    vocabulary = {token: index for index, token in enumerate([*special, *string.ascii_lowercase, *" .,!?"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[STOP]", "unk_token": "[UNK]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    mx.random.seed(0)
    model = Model(ModelConfig.from_dict({**config, "model_path": str(folder)}))
    language = model.language_model
    # With the layer zeroed, each token alone decides the next: [START], eight letters, [STOP].
    language.layers[0].update(tree_map(mx.zeros_like, language.layers[0].parameters()))
    chain = [vocabulary[token] for token in ["[START]", *"abcdefgh", "[STOP]"]]
    embedding, head = mx.zeros((64, 32)), mx.zeros((64, 32))
    for step in range(len(chain) - 1):
        embedding[chain[step], step] = 1.0
        head[chain[step + 1], step] = 20.0
    language.embed_tokens.weight, language.lm_head.weight = embedding, head
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return folder
