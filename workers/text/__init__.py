"""What the `chat` and `vlm` workers share: their HTTP server, request fields and use of transformers."""
