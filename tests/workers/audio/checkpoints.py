"""Tiny checkpoints with generated weights, for architectures whose real weights the tests can't download."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten

KOKORO_VOICES = ["af_alloy", "af_heart", "bm_george", "ef_dora"]
TEXT_ENCODER = "google-t5/t5-small"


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


def qwen3_asr_with_repo_code(folder, marker):
    """A model that mlx-audio loads with `trust_remote_code=True`. Its repo's code creates `marker`."""
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = {
        # Unknown to transformers, which then has no tokenizer of its own. mlx-audio goes by the folder's name.
        "model_type": "custom",
        "audio_config": {"encoder_layers": 1, "d_model": 16, "encoder_ffn_dim": 16, "downsample_hidden_size": 4},
        "text_config": {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, **layers},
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
