"""The model that `run` or `launch` was given, as the router knows it."""

import os
from typing import Any

from router.cli.client import Client, ClientError
from router.cli.waiting import watching


def choose(client: Client, name: str, needed: str) -> tuple[str, dict[str, Any]]:
    """Its name for the router, and its card. If only its files can tell the `needed` field, it is loaded first."""
    if not name.strip():
        raise ClientError("The model's name is empty.")
    card = {} if name.startswith(".") else _card(client, name)
    if not card and os.path.exists(name):
        name = os.path.abspath(name)  # the router has another working directory
        card = _card(client, name)
    if card.get(needed):
        return name, card
    try:
        with watching(client, name):
            return name, client.load(name)
    except ClientError as error:
        if error.code in ("admin_only", "not_managed"):
            return name, card
        raise


def _card(client: Client, name: str) -> dict[str, Any]:
    try:
        return client.card(name)
    except ClientError as error:
        if error.code != "model_not_found":  # a hub id or a folder is unknown until it has been used
            raise
    return {}
