"""From a request to a prompt, and from the tokens of an answer to what the client gets. Nothing here imports MLX."""
