"""From a client's name to a model, and from a model to its files, kind and size on disk."""
