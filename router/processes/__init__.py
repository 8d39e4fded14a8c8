"""Process trees: starting, watching and ending them. Nothing here knows of models."""
