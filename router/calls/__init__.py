"""Finds the model in a request, and relays the request to that model's worker."""
