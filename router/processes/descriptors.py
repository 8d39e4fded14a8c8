"""The router's own file descriptors."""

import contextlib
import os
import resource

# macOS starts a process with 256, and some versions refuse more than 10,240.
WANTED_LIMITS = (65536, 10240)


def fill_standard() -> None:
    """Open /dev/null for a closed stdin, stdout or stderr. Else a socket would get that number, and libuv aborts."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return WANTED_LIMITS[0] if soft == resource.RLIM_INFINITY else soft


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in WANTED_LIMITS:
        if limit() < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
