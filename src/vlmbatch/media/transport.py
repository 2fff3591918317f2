"""Send HTTP requests as the proxy variables say, and only to addresses that a manifest may reach."""

import functools
import ipaddress
import socket
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpcore
import httpx

from vlmbatch.errors import RowError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

# Clouds hand out a machine's credentials at link-local addresses, and at these.
_METADATA = frozenset(map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200")))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LOOKUP_SECONDS = 60  # for which a name's addresses are kept
_checked: ContextVar[Sequence[str]] = ContextVar("checked")  # the addresses of the request being sent


class Connections:
    """The pools and name lookups that downloads share. httpx's own reading of NO_PROXY fails on IPv6."""

    def __init__(self) -> None:
        self._proxies = urllib.request.getproxies()
        self._transports: dict[str | None, httpx.HTTPTransport] = {}
        self._lock = threading.Lock()
        self._look_up = functools.lru_cache(4096)(lambda host, period: _look_up(host))
        self._look_up_for_proxy = functools.lru_cache(4096)(look_up_if_known)

    def addresses(self, url: httpx.URL) -> Sequence[str]:
        """Give none for a name that only the proxy can look up."""
        host = url.raw_host.decode()
        if proxy_for(url, self._proxies):
            return self._look_up_for_proxy(host)
        try:
            return self._look_up(host, time.monotonic() // _LOOKUP_SECONDS)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error

    def send(self, request: httpx.Request, addresses: Sequence[str]) -> httpx.Response:
        proxy = proxy_for(request.url, self._proxies)
        with self._lock:
            if proxy not in self._transports:
                pool = httpx.Limits(max_connections=None, max_keepalive_connections=64)
                self._transports[proxy] = httpx.HTTPTransport(proxy=proxy, limits=pool)
                if proxy is None:  # httpx has no argument for this
                    self._transports[proxy]._pool._network_backend = _CheckedBackend()
            transport = self._transports[proxy]
        _checked.set(addresses)
        return transport.handle_request(request)

    def close(self) -> None:
        with self._lock:
            for transport in self._transports.values():
                transport.close()


class GuardedTransport(httpx.BaseTransport):
    """Carries one download. Once a public host has answered, it can redirect only to public ones."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._public_hosts: set[str] = set()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if not (host := request.url.host):
            raise httpx.UnsupportedProtocol("The URL has no host.")
        addresses = allowed(host, self._connections.addresses(request.url))
        public = [one for one in addresses if _plain(one).is_global]
        if addresses and self._public_hosts and host not in self._public_hosts:
            if not (addresses := public):
                raise RowError("not_allowed", f"a public host redirects it to {host}, which is private")
        elif public or not addresses:
            self._public_hosts.add(host)
        return self._connections.send(request, addresses)


def proxy_for(url: httpx.URL, proxies: Mapping[str, str]) -> str | None:
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    for entry in proxies.get("no", "").replace(",", " ").split():
        if entry in ("*", f"{url.scheme}://{url.host}", f"{url.scheme}://{url.netloc.decode()}"):
            return None
        with suppress(ValueError):  # one or the other is a name
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def retry_after(headers: httpx.Headers) -> float:
    """Return the seconds to wait. A date counts from the server's own clock, where it shows it."""
    value = headers.get("retry-after", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    until, now = parsedate_tz(value), parsedate_tz(headers.get("date", ""))
    return mktime_tz(until) - (mktime_tz(now) if now else time.time()) if until else 0.0


def _look_up(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(one[4][0]) for one in found))


def allowed(host: str, addresses: Sequence[str]) -> list[str]:
    """Drop the link-local addresses, which a machine on the LAN may have beside its usual one."""
    kept = [one for one in addresses if not (_plain(one).is_link_local or _plain(one) in _METADATA)]
    if addresses and not kept:
        raise RowError("not_allowed", f"{host} is a link-local or cloud metadata address")
    return kept


def look_up_if_known(host: str) -> list[str]:
    try:
        return _look_up(host)
    except OSError:
        return []


def _plain(text: str) -> Address:
    """Give the IPv4 address that an IPv6 one stands for, if it does."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return ipaddress.IPv4Address(address.packed[-4:])
    return address


class _CheckedBackend(httpcore.SyncBackend):
    """Connects to the addresses that were checked, as a second lookup could give others."""

    def connect_tcp(self, host: str, *arguments: Any, **keywords: Any) -> httpcore.NetworkStream:
        *others, last = _checked.get()
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return super().connect_tcp(address, *arguments, **keywords)
        return super().connect_tcp(last, *arguments, **keywords)
