# yaml-language-server: $schema=registry.schema.json
#
# A whole voice assistant for Home Assistant, on a Mac with 16 GB or more. docs/home-assistant.md has the steps.
#
#   mlx-swap pull --config config/home-assistant.yaml
#   HOME_KEY=... mlx-swap serve --config config/home-assistant.yaml

host: 0.0.0.0
api_keys:
  - {key: "${HOME_KEY}", name: home, priority: high}

# Wyoming has no keys: anyone who can reach this port can use `ears` and `voice`.
wyoming_host: 0.0.0.0
wyoming_port: 10300

memory_budget: 10GB
idle_ttl: 1h

default_models:
  stt: ears
  tts: voice

models:
  ears:
    model: mlx-community/whisper-large-v3-turbo
  voice:
    model: mlx-community/Kokoro-82M-bf16    # needs the kokoro extra
    defaults: {voice: af_heart}
  assistant:
    model: mlx-community/Qwen3-4B-Instruct-2507-4bit
