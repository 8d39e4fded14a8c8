"""The HTTP surface: routes, keys, errors, metrics and the status page."""
