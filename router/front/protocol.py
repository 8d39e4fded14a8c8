"""What a router tells a front, and the headers between the two."""

import secrets
from dataclasses import dataclass

REPORT_PATH = "/api/placement"
OFFER_PATH = "/api/placement/offer"

# On each request through a front: LOOPBACK if the front listens only there, so that `Host` is checked as it would be.
FRONT_HEADER = "X-Front"
LOOPBACK = "loopback"
# A router declines a request that no worker has begun and that another machine may serve. The status is one on which
# HAProxy can retry, and the header holds the true one.
DECLINED_STATUS = 425
DECLINED_HEADER = "X-Front-Declined"
# From HAProxy to the front: the number of the machine that had the conversation's last turn, or NEW for a first turn.
CONVERSATION_HEADER = "X-Front-Conversation"
NEW = "new"
MACHINE_HEADER = "X-Machine"

# Each id of a stored response or item starts with this, which tells a front whose it is.
TAG = secrets.token_hex(4)


@dataclass(frozen=True, slots=True)
class Copy:
    """A model on one machine."""

    model: str
    aliases: tuple[str, ...] = ()
    state: str = "unloaded"
    size_bytes: int = 0  # what it holds without its cache, or else is expected to; 0 if that is unknown
    load_seconds: float = 1.0
    in_flight: int = 0
    queued: int = 0
    max_concurrency: int | None = None
    idle_seconds: float = 0.0
    is_pinned: bool = False
    is_remote: bool = False  # a `url` model, which takes no room
    keeps_responses: bool = False  # its own server stores them, under ids that have no tag


@dataclass(frozen=True, slots=True)
class Offer:
    """What a router makes of a name, for one key."""

    name: str  # the model's name or the alias, as it is listed
    copy: Copy
    has_files: bool = True
    is_failing: bool = False
    too_large: str | None = None  # the message of its 507


@dataclass(frozen=True, slots=True)
class Report:
    """A machine's room, and the models that have or wait for some of it."""

    budget_bytes: int | None
    copies: tuple[Copy, ...] = ()
    max_resident: int | None = None
    is_under_pressure: bool = False
    is_closing: bool = False
    has_keys: bool = False
    max_body_bytes: int = 0
    tag: str = ""
