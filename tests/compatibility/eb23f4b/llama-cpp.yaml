# yaml-language-server: $schema=registry.schema.json
#
# llama.cpp's server beside built-in MLX models, all within one budget. Any server that can be told its port
# works the same way. Change the paths to your own GGUF files.
#
#   mlx-swap check config/llama-cpp.yaml
#   mlx-swap serve --config config/llama-cpp.yaml

memory_budget: 70%
idle_ttl: 20m

models:
  coder:
    command: >
      llama-server --port ${PORT} --ctx-size 32768 --jinja
      --model ~/models/Qwen2.5-Coder-7B-Instruct-Q4_K_M.gguf
      --slot-save-path ${PROMPT_STORE}
    # With that last line, its conversations are saved at an eviction and restored at the next load.
    # The file's size says nothing of the context's cache, so the whole is declared.
    memory: 8GB

  embeddings:
    command:
      - llama-server
      - --port
      - ${PORT}
      - --embeddings
      - --model
      - ~/models/nomic-embed-text-v1.5.Q8_0.gguf
    aliases: [text-embedding-3-small]

  chat:
    model: mlx-community/Qwen3-4B-Instruct-2507-4bit

  whisper:
    model: openai/whisper-large-v3-turbo
    aliases: [whisper-1]

  # A server on another machine is only forwarded to:
  # studio:
  #   url: http://studio.local:8000
  #   api_key: ${STUDIO_KEY}
