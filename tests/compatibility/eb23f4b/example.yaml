# yaml-language-server: $schema=registry.schema.json
#
# Two small models that run on a Mac and on a Linux CPU. Each is downloaded when it is first asked for.
#
#   mlx-swap serve --config config/example.yaml

idle_ttl: 10m

models:
  whisper:
    model: openai/whisper-tiny
    aliases: [whisper-1]

  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
