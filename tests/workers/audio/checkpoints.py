"""Tiny checkpoints with generated weights, for architectures whose real weights the tests can't download."""

import dataclasses
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models

KOKORO_VOICES = ["af_alloy", "af_heart", "bm_george", "ef_dora"]
TEXT_ENCODER = "google-t5/t5-small"

_TINY_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def _save(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def tiny_nemotron(folder):
    """A Parakeet-like model with live sessions, which hears "hello" once every 80 ms."""
    from mlx_audio.stt.models.nemotron_asr import Model, ModelConfig

    vocabulary = ["<unk>", "▁hello"]
    config = {
        "model_type": "nemotron_asr",
        "encoder": {"n_layers": 1, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 4},
        "prompt": {"num_prompts": 2, "prompt_hidden": 8, "prompt_dictionary": {"auto": 0, "en": 1}},
        "decoder": {"pred_hidden": 8, "pred_rnn_layers": 1, "vocab_size": len(vocabulary)},
        "joint": {"joint_hidden": 8, "encoder_hidden": 16, "pred_hidden": 8, "num_classes": len(vocabulary)},
        "vocabulary": vocabulary,
        "max_symbols": 1,
    }
    weights = dict(tree_flatten(Model(ModelConfig.from_dict(config)).parameters()))
    output_bias = next(name for name, value in weights.items() if name.startswith("joint") and value.shape == (3,))
    return _save(folder, config, {**weights, output_bias: mx.array([0.0, 1000.0, 0.0])})


def _save_tokenizer(folder, tokens, **settings):
    """Each of `tokens` is found wherever it is in a text. The first stands for anything else, and the second ends."""
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=tokens[0]))
    tokenizer.add_tokens(tokens[1:])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": tokens[0], "eos_token": tokens[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _reciting(model, chain):
    """Weights with which each token of `chain` leads to the next, whatever came before it."""
    weights = dict(tree_flatten(model.parameters()))
    for name, value in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = mx.zeros_like(value)
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            # Neighbours overlap and each row is longer than the last, so this works with a tied head too.
            weights[name] = mx.zeros_like(value)
            for step, token in enumerate(chain):
                weights[name][token, step : step + 2] = 10 * 3**step
    return weights


def tiny_qwen3_asr(folder, channels=4):
    """Hears "one two" in anything."""
    from mlx_audio.stt.models.qwen3_asr import Model, ModelConfig

    tokens = [
        "<unk>",
        "<|im_end|>",
        "<|audio_pad|>",
        "assistant\n",
        "language ",
        "English",
        "<asr_text>",
        "one",
        " two",
    ]
    encoder = {"encoder_layers": 1, "d_model": 16, "encoder_ffn_dim": 16, "encoder_attention_heads": 2}
    config = {
        "model_type": "qwen3_asr",
        "audio_config": {**encoder, "downsample_hidden_size": channels, "output_dim": 16},
        "text_config": {**_TINY_DECODER, "vocab_size": len(tokens)},
        "audio_token_id": 2,
        "support_languages": ["English", "German"],
    }
    _save(folder, config, _reciting(Model(ModelConfig.from_dict(config)), [3, 4, 5, 6, 7, 8, 1]))
    _save_tokenizer(folder, tokens)
    (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": 128}))
    return folder


def tiny_glm_asr(folder):
    """Hears "one two" in anything."""
    from mlx_audio.stt.models.glmasr import Model, ModelConfig

    tokens = ["<unk>", "<|end|>", "<|assistant|>\n", "one", " two"]
    config = {
        "model_type": "glmasr",
        "whisper_config": {"d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "encoder_layers": 1},
        "lm_config": {**_TINY_DECODER, "vocab_size": len(tokens), "rope_dim": 8, "eos_token_id": [1]},
    }
    _save(folder, config, _reciting(Model(ModelConfig.from_dict({**config})), [2, 3, 4, 1]))
    _save_tokenizer(folder, tokens)
    return folder


def echoing_granite_speech(folder):
    """Fails on every request, with the instruction that the model was about to get as the message."""
    config = {
        "model_type": "granite_speech",
        "encoder_config": {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "dim_head": 8},
        "projector_config": {**_TINY_DECODER, "encoder_hidden_size": 16},
        "text_config": {**_TINY_DECODER, "vocab_size": 2},
    }
    _save(folder, config, {"unused": mx.zeros(1)})
    template = "{{ raise_exception('<' + messages[-1].content.replace('<|audio|>', '') + '>') }}"
    _save_tokenizer(folder, ["<unk>", "<|end|>"], chat_template=template)
    return folder


def tiny_orpheus(folder, hub_cache):
    """Gives one frame of noise for each text. Its codec goes in `hub_cache`, where mlx-audio will look for it."""
    from mlx_audio.codec.models.snac import SNAC
    from mlx_audio.lm.models.llama import Model, ModelArgs

    rates = {"encoder_rates": [2, 4, 8, 8], "decoder_rates": [8, 8, 4, 2], "vq_strides": [4, 2, 1]}
    codec = {"sampling_rate": 24_000, "encoder_dim": 2, "decoder_dim": 32, "attn_window_size": None, **rates}
    repo, commit = hub_cache / "models--mlx-community--snac_24khz", "0" * 40
    _save(repo / "snapshots" / commit, codec, dict(tree_flatten(SNAC(**codec).parameters())))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    config = {**_TINY_DECODER, "model_type": "llama", "vocab_size": 156_940, "rms_norm_eps": 1e-6}
    # The prompt's last token, the start of the audio, one frame of seven codes, and the end of the audio.
    chain = [128_260, 128_257, *range(128_266, 156_938, 4096), 128_258]
    _save(folder, {**config, "tokenizer_name": str(folder)}, _reciting(Model(ModelArgs.from_dict(config)), chain))
    _save_tokenizer(folder, ["<unk>", "<|end|>"])
    return folder


def whisper_conversion(source, folder):
    """whisper-tiny as mlx-community lays it out: OpenAI's names, one archive of weights, and no processor."""
    from mlx_audio.stt.models.whisper.whisper import Model, ModelDimensions

    shape = ModelDimensions.from_dict(json.loads((source / "config.json").read_bytes()))
    weights = Model(shape).sanitize(mx.load(str(source / "model.safetensors")))
    heads = json.loads((source / "generation_config.json").read_bytes())["alignment_heads"]
    folder.mkdir(parents=True)
    mx.savez(str(folder / "weights.npz"), alignment_heads=mx.array(heads), **weights)
    (folder / "config.json").write_text(json.dumps({**dataclasses.asdict(shape), "model_type": "whisper"}))
    return folder


def qwen3_asr_with_repo_code(folder, marker):
    """A model that mlx-audio loads with `trust_remote_code=True`. Its repo's code creates `marker`."""
    config = {
        # Unknown to transformers, which then has no tokenizer of its own. mlx-audio goes by the folder's name.
        "model_type": "custom",
        "audio_config": {"encoder_layers": 1, "d_model": 16, "encoder_ffn_dim": 16, "downsample_hidden_size": 4},
        "text_config": {**_TINY_DECODER, "vocab_size": 8},
    }
    _save(folder, config, {"unused": mx.zeros(1)})
    (folder / "preprocessor_config.json").write_text("{}")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "custom.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "class Custom:\n"
        "    register_for_auto_class = from_pretrained = classmethod(lambda cls, *args, **kwargs: cls())\n"
    )
    return folder


def tiny_kokoro(folder):
    """Gives noise, two frames of it for each phoneme at normal speed."""
    from mlx_audio.tts.models.kokoro import Model, ModelConfig

    phonemes = [*map(chr, range(0x20, 0x7F)), *map(chr, range(0x250, 0x2D1))]
    config = {
        "model_type": "kokoro",
        "istftnet": {
            "resblock_kernel_sizes": [3],
            "resblock_dilation_sizes": [[1, 3, 5]],
            "upsample_rates": [2, 2],
            "upsample_kernel_sizes": [4, 4],
            "upsample_initial_channel": 512,
            "gen_istft_n_fft": 20,
            "gen_istft_hop_size": 5,
        },
        "plbert": {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "hidden_size": 16,
            "intermediate_size": 16,
            "max_position_embeddings": 512,
        },
        "dim_in": 64,
        "hidden_dim": 512,
        "max_conv_dim": 512,
        "style_dim": 128,
        "n_mels": 80,
        "n_layer": 1,
        "dropout": 0.0,
        "max_dur": 4,
        "multispeaker": True,
        "text_encoder_kernel_size": 5,
        "n_token": len(phonemes) + 1,
        "vocab": {phoneme: index for index, phoneme in enumerate(phonemes, 1)},
    }
    mx.random.seed(0)
    model = Model(ModelConfig.from_dict(config))
    weights = dict(tree_flatten(model.parameters()))
    weights |= {name: mx.zeros_like(value) for name, value in weights.items() if "duration_proj" in name}
    # A checkpoint has PyTorch's layout wherever loading transposes.
    loaded = model.sanitize(weights)
    weights |= {name: value.swapaxes(1, 2) for name, value in weights.items() if loaded[name].shape != value.shape}
    _save(folder, config, {name: value.astype(mx.float32) for name, value in weights.items()})
    (folder / "voices").mkdir()
    for voice in KOKORO_VOICES:
        mx.save_safetensors(str(folder / "voices" / voice), {"voice": mx.random.normal((510, 1, 256)) * 0.1})
    return folder


def tiny_sam_audio(folder):
    """Gives two tracks of noise at 8 kHz. Its text encoder is a real T5."""
    from mlx_audio.sts.models.sam_audio import SAMAudio, SAMAudioConfig

    codec = {"encoder_dim": 2, "latent_dim": 16, "decoder_dim": 96, "codebook_dim": 4, "sample_rate": 8000}
    config = {
        "audio_codec": codec,
        "text_encoder": {"name": TEXT_ENCODER, "dim": 512},
        "transformer": {"dim": 32, "n_heads": 2, "n_layers": 1, "context_dim": 32, "out_channels": 8},
    }
    return _save(folder, config, dict(tree_flatten(SAMAudio(SAMAudioConfig.from_dict(config)).parameters())))
