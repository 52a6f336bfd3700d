"""HOST:PORT addresses: parsing, resolving and listening."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from feedline.protocol.errors import FeedlineError, UsageError
from feedline.protocol.limits import DEFAULT_PORT

LOCAL = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, default_port: int = DEFAULT_PORT) -> Address:
        pattern = r"(?:tcp://)?(?:\[([0-9a-fA-F:.]+(?:%\w+)?)\]|(\w[\w.-]{0,252}))(?::(\d{1,5}))?"
        match = re.fullmatch(pattern, text.strip(), re.ASCII) if isinstance(text, str) else None
        if not match or int(match[3] or 0) > 65535 or (match[2] or "").isdigit():
            raise UsageError(f"{text!r} isn't an address. Write HOST:PORT, such as head:7700 or [::1]:7700.")
        return cls(match[1] or match[2], int(match[3] or default_port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[Address]:
        """The numeric addresses, IPv4 first. Raises FeedlineError if there are none."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise FeedlineError(f"the name {self.host!r} doesn't resolve ({error})") from None
        hosts = sorted(dict.fromkeys(str(info[4][0]) for info in found), key=lambda host: ":" in host)
        return [Address(host, self.port) for host in hosts]


def broker_address(given: str | None) -> Address:
    return Address.parse(given if given is not None else os.environ.get("FEEDLINE_BROKER") or LOCAL)


def unmapped(host: str) -> str:
    """An IPv4 peer of an IPv6 socket, as IPv4."""
    return host.removeprefix("::ffff:") if "." in host else host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(unmapped(host)).is_loopback
    except ValueError:
        return False


def listen(address: Address) -> socket.socket:
    host = address.resolve()[0].host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, address.port), family=family, backlog=4096, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise FeedlineError(f"can't listen on {address}: {cause}. Choose another address or port.") from None


def everywhere() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def bound_address(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def process_name() -> str:
    return f"{socket.gethostname()[:200]}/{os.getpid()}"
