"""The routes that are translated: the I/O around the pure code of `router/dialects`."""
