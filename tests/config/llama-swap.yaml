# A config for llama-swap, with one of each thing that `mlx-swap init --from` meets.
healthCheckTimeout: 240
logLevel: info
globalTTL: 900
apiKeys:
  - ${env.SWAP_KEY}

macros:
  server: >
    llama-server
    --port ${PORT}
  ctx: 4096
  sizes: --ctx-size ${ctx}
  shelf: >-
    ${env.HOME}/models

models:
  coder:
    macros: {ctx: 16384, warmth: 0.7}
    cmd: |
      # ${server} is defined above
      ${server}
      --model ${shelf}/coder.gguf \
      ${sizes} --alias ${MODEL_ID}
      --chat-template-kwargs '{"style": "brief"}'
    env:
      - GGML_FLAGS=a=1
    ttl: 60
    aliases: [gpt-4o]
    description: Writes code
    filters:
      stripParams: top_k
      setParams: {temperature: "${warmth}", top_p: 0.9}
      setParamsByID:
        "${MODEL_ID}:deep": {reasoning_effort: high}
  écoute:
    cmd: whisper-server --port 9010 --threads 9010
    proxy: http://127.0.0.1:9010
    checkEndpoint: /
    useModelName: whisper-1
    concurrencyLimit: 2
    ttl: -1
  boxed:
    cmd: docker run --rm -p 9020:8080 image
    proxy: http://localhost:9020
    cmdStop: docker stop boxed
  broken:
    cmd: ${nowhere} --port ${PORT}

hooks:
  on_startup:
    preload: [gpt-4o]

peers:
  studio:
    proxy: http://studio.local:8080
    apiKey: ${env.STUDIO_KEY}
    models: [large]
