"""Hosts, ports and the listening socket."""

import ipaddress
import os
import re
import socket

from oploom.errors import OploomError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(:\d*)?")
_STALL_SECONDS = 120


def split(authority: str) -> tuple[str, str | None]:
    """The name and the port of a Host header. A malformed one has no name."""
    match = _AUTHORITY.fullmatch(authority)
    return (match[1] or match[2], match[3]) if match else ("", None)


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def resolve(host: str) -> str:
    """An IP address of `host`. IPv4 comes first, as not every client tries IPv6."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OploomError(f"--host {host!r} is not an address: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        problem = f"Cannot listen on port {port} of {address}: {os.strerror(error.errno or 0)}."
        raise OploomError(f"{problem} See --host and --port.") from None
    # Connections inherit this, and asyncio would not set it on a socket that it did not make.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # A client that reads no more would keep its places in the queue for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)
    return listener


def url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
