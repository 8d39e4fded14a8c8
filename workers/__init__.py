"""Worker processes, one model each. Nothing here imports the router."""
