"""Telling the local network of the Wyoming port by zeroconf, so that Home Assistant finds it unasked."""

import asyncio
import ipaddress
import logging
import socket

import psutil
import zeroconf
from zeroconf.asyncio import AsyncServiceInfo, AsyncZeroconf

log = logging.getLogger(__name__)

SERVICE_TYPE = "_wyoming._tcp.local."
LOOK_AGAIN_SECONDS = 30.0


def addresses_of(host: str) -> list[str]:
    """Where a listener on this address can be reached."""
    if not ipaddress.ip_address(host).is_unspecified:
        return [host]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    found = (each.address for card in psutil.net_if_addrs().values() for each in card if each.family == family)
    return sorted({str(ip) for ip in map(ipaddress.ip_address, found) if not (ip.is_loopback or ip.is_link_local)})


async def announce(host: str, port: int) -> None:
    """Until cancelled. A service may start before the network, and a laptop moves, so it watches the addresses."""
    # Home Assistant tells a service from one that it knows by this name, so it must not change between starts.
    name = f"mlx-swap-{socket.gethostname().partition('.')[0][:30]}-{port}"
    while True:
        addresses = addresses_of(host)
        try:
            if addresses:
                await _announce_at(name, host, addresses, port)
        except (OSError, zeroconf.Error) as error:
            log.warning("can't announce Wyoming, so give Home Assistant its address by hand: %r", error)
        await _until_changed(host, addresses)


async def _announce_at(name: str, host: str, addresses: list[str], port: int) -> None:
    service = AsyncServiceInfo(
        SERVICE_TYPE, f"{name}.{SERVICE_TYPE}", port, parsed_addresses=addresses, server=f"{name}.local."
    )
    async with AsyncZeroconf(interfaces=addresses) as responder:
        await (await responder.async_register_service(service))
        await _until_changed(host, addresses)


async def _until_changed(host: str, addresses: list[str]) -> None:
    while addresses_of(host) == addresses:
        await asyncio.sleep(LOOK_AGAIN_SECONDS)
