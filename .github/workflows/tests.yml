name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    # .ci/run installs Debian's packages as root, and Ubuntu's Chromium is a snap.
    container:
      image: python:3.11-bookworm
      # The tests wait for orphaned workers to go, which needs a process 1 that reaps them.
      options: --init
    timeout-minutes: 60
    env:
      HF_HOME: /tmp/huggingface
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: /tmp/huggingface/hub
          key: models-linux-${{ hashFiles('tests/support/models.py') }}
      - run: bash .ci/run

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-macos-${{ hashFiles('tests/support/models.py') }}
      - id: install
        run: python -m pip install -c constraints.txt -e '.[test]'
      # The tests read its chat templates, and never import it.
      - run: python -m pip install -c constraints.txt --no-deps trl
      - run: python -m pytest
      # Its report on Metal and memory is most useful when a test has failed.
      - if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        name: Run a model on the GPU, and check its memory and a resumed conversation
        shell: bash
        run: |
          mlx-swap doctor --json | tee "$RUNNER_TEMP/doctor.json"
          jq --exit-status '.device == "gpu"' "$RUNNER_TEMP/doctor.json"
