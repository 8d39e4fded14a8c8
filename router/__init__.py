"""The proxy and its process table. Nothing here imports MLX or transformers."""
