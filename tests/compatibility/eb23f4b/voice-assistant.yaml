# yaml-language-server: $schema=registry.schema.json
#
# A voice assistant on a Mac with 16 GB or more. Hearing and speech stay loaded, so that no turn waits for them.
# The language models share the rest of the budget. Kokoro needs the kokoro extra, and `vision` the vlm extra.
#
#   mlx-swap pull --config config/voice-assistant.yaml
#   mlx-swap serve --config config/voice-assistant.yaml

memory_budget: 10GB
idle_ttl: 15m

default_models:
  stt: ears
  tts: voice
  chat: assistant

models:
  ears:
    model: mlx-community/parakeet-tdt-0.6b-v3
    aliases: [whisper-1]
    pinned: true

  voice:
    model: mlx-community/Kokoro-82M-bf16
    aliases: [tts-1]
    defaults: {voice: af_heart}
    pinned: true

  assistant:
    model: mlx-community/Qwen3-4B-Instruct-2507-4bit
    preload: true
    idle_ttl: 1h

  vision:
    model: mlx-community/gemma-3-4b-it-4bit
    idle_ttl: 2m
