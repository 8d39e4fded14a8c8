"""The routes of Messages, Responses and Ollama's API: the I/O around the pure code of `router.dialects`."""
