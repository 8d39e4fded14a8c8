"""Everything below the tokens: loading with mlx-lm or mlx-vlm, the batch, memory, and cached and saved prompts."""
