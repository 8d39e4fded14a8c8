"""The stt, tts and separation workers. The router imports `voices`, so this file imports nothing."""
