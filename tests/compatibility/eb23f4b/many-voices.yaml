# yaml-language-server: $schema=registry.schema.json
#
# More speech models than should be in memory at once. At most two are resident, and the least recently used one
# makes way. Aliases share their model's worker, so switching among them loads nothing.
# Kokoro needs the kokoro extra.
#
#   mlx-swap serve --config config/many-voices.yaml

max_resident_models: 2
idle_ttl: 5m

# Requests may name reference recordings in this folder, for voice cloning.
allow_paths: [~/voices]

default_models:
  tts: kokoro

models:
  kokoro:
    model: mlx-community/Kokoro-82M-bf16
    aliases:
      tts-1: {voice: af_heart}
      narrator: {voice: bm_george, speed: 0.9}
      newsreader: {voice: bf_emma}
      coach: {voice: am_michael, speed: 1.15}

  orpheus:
    model: mlx-community/orpheus-3b-0.1-ft-4bit
    aliases:
      tara: {voice: tara}
      leo: {voice: leo}

  qwen:
    model: mlx-community/Qwen3-TTS-12Hz-1.7B-CustomVoice-8bit
    aliases:
      ryan: {voice: Ryan}
      vivian: {voice: Vivian}

  soprano:
    model: mlx-community/Soprano-1.1-80M-bf16

  clone:
    model: mlx-community/csm-1b
    idle_ttl: 1m
    memory_limit: 10GB
