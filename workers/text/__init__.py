"""What the `chat` and `vlm` workers share: their HTTP server, request fields and use of transformers.

The audio workers use its guard on a model's own code too.
"""
