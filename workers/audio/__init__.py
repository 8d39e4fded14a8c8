"""The stt, tts and separation workers, which run mlx-audio's models."""
