"""Wyoming, the protocol of Home Assistant's voice pipelines, as pure code. `router/wyoming` does its I/O."""
