"""Small GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

WIDTH, HEADS, CONTEXT = 64, 4, 512


def write_gguf(path, pooling=None, architecture="llama"):
    """A llama of random weights, with a token for each byte, that llama-server runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    words = [f"w{number}" for number in range(1024)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])
    writer.add_chat_template("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    random = np.random.default_rng(0)
    output = random.standard_normal((len(tokens), WIDTH), np.float32)
    output[: -len(words)] = 0  # it says only words, since random bytes aren't UTF-8
    writer.add_tensor("token_embd.weight", random.standard_normal((len(tokens), WIDTH), np.float32))
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.standard_normal((WIDTH, WIDTH), np.float32) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
