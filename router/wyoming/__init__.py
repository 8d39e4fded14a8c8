"""The Wyoming port, through which Home Assistant reaches the default speech models."""
