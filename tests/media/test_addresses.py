"""Which addresses a manifest can reach. Names and connections are stubs, so nothing is sent anywhere."""

import ipaddress
import socket
from types import SimpleNamespace

import fsspec
import httpcore
import pytest

from vlmbatch.media import limits

PUBLIC, PUBLIC_6, LAN, LINK_LOCAL = "93.184.216.34", "2606:2800:220:1::1", "192.168.1.5", "169.254.7.7"


@pytest.fixture(autouse=True)
def network(monkeypatch, red_png):
    """Looks up `names`, and gives `redirects` in turn and then a picture. `reached` lists the connections."""
    names = {"shop.test": [PUBLIC], "cdn.test": [PUBLIC_6], "nas.test": [LAN], "near.test": [LINK_LOCAL]}
    network = SimpleNamespace(names=names, redirects=[], reached=[], down=[])

    def getaddrinfo(host, *_, **__):
        try:
            found = names.get(host) or [str(ipaddress.ip_address(int(host) if host.isdecimal() else host))]
        except ValueError:
            raise socket.gaierror("Name or service not known") from None
        return [(0, 0, 0, "", (one, 0)) for one in (found() if callable(found) else found)]

    def connect_tcp(_, host, *arguments, **keywords):
        if host in network.down:
            raise httpcore.ConnectError("refused")
        network.reached.append(host)
        status = f"302 Found\r\nLocation: {network.redirects.pop(0)}" if network.redirects else "200 OK"
        head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(red_png)}\r\n\r\n"
        return httpcore.MockStream([head.encode() + red_png])

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(httpcore.SyncBackend, "connect_tcp", connect_tcp)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("A real connection was tried."))
    monkeypatch.setattr(limits, "BACKOFF_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "*")
    return network


@pytest.mark.parametrize(
    "host",
    [
        LINK_LOCAL,
        "near.test",
        str(int(ipaddress.ip_address(LINK_LOCAL))),
        f"[::ffff:{LINK_LOCAL}]",
        f"[64:ff9b::{LINK_LOCAL}]",
        "[fe80::1]",
        "[fd00:ec2::254]",
    ],
)
def test_a_link_local_address_is_refused_however_it_is_named(failure, network, host):
    assert failure(f"http://{host}/a.png").kind == "not_allowed" and network.reached == []
    network.redirects = [f"http://{host}/a.png"]
    assert failure("http://nas.test/a.png").kind == "not_allowed" and network.reached == [LAN]


@pytest.mark.parametrize(
    "host", ["nas.test", "127.0.0.1:8080", "10.0.0.1", "100.64.0.1", "0.0.0.0", "[::1]", f"[::ffff:{LAN}]"]
)
def test_a_private_host_works_if_the_manifest_names_it_but_not_if_a_public_one_does(
    load, failure, network, host
):
    assert load(f"http://{host}/a.png").width == 6
    network.reached.clear()
    network.redirects = ["https://cdn.test/b.png", f"http://{host}/a.png"]
    error = failure("http://shop.test/a.png")
    assert error.kind == "not_allowed" and "private" in error.message
    assert network.reached == [PUBLIC, PUBLIC_6]


def test_a_private_host_can_redirect_anywhere_until_a_public_one_has_answered(load, failure, network):
    network.redirects = ["http://10.0.0.1/a.png", "http://shop.test/a.png"]
    assert load("http://nas.test/a.png").width == 6 and network.reached == [LAN, "10.0.0.1", PUBLIC]
    network.redirects = ["http://shop.test/a.png", "http://nas.test/b.png"]
    assert failure("http://nas.test/a.png").kind == "not_allowed"


def test_of_several_addresses_only_the_allowed_are_tried(load, network):
    network.names["nas.test"], network.down = ["fe80::1", PUBLIC_6, LAN], [PUBLIC_6]
    network.redirects = ["/b.png"]
    assert load("http://nas.test/a.png").width == 6 and network.reached == [LAN, LAN]
    network.names["cdn.test"], network.redirects = [LAN, PUBLIC], ["http://cdn.test/a.png"]
    assert load("http://shop.test/a.png").width == 6 and network.reached[2:] == [PUBLIC, PUBLIC]


def test_a_name_cannot_change_between_the_check_and_the_connection(load, network):
    network.names["shop.test"] = iter([[PUBLIC], [LINK_LOCAL]]).__next__
    assert load("http://shop.test/a.png").width == 6 and network.reached == [PUBLIC]


def test_an_unknown_name_is_tried_again_later(failure):
    error = failure("http://typo.test/a.png")
    assert error.kind == "fetch" and "not known" in error.message


def test_a_proxy_on_the_lan_carries_what_is_allowed(load, failure, network, monkeypatch):
    monkeypatch.setenv("http_proxy", f"{LAN}:3128")
    monkeypatch.setenv("no_proxy", "")
    network.redirects = ["http://shop.test/a.png", "http://unknown-here.test/a.png"]
    assert load("http://only-the-proxy-knows.test/a.png").width == 6 and network.reached == [LAN] * 3
    assert failure("http://near.test/a.png").kind == "not_allowed"
    network.redirects = ["http://10.0.0.1/a.png"]
    assert failure("http://only-the-proxy-knows.test/a.png").kind == "not_allowed"
    assert len(network.reached) == 4


@pytest.mark.parametrize(
    "url",
    [
        "ftp://near.test/a.png",
        f"zip://a.png::sftp://{LINK_LOCAL}/a.zip",
        "simplecache::http://near.test/a.png",
        "zip://a.png::https://shop.test/a.zip",
    ],
)
def test_fsspec_is_no_way_round(failure, network, monkeypatch, url):
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda *_, **__: pytest.fail("fsspec was given the URL."))
    network.redirects = ["http://nas.test/a.zip"]
    assert failure(url).kind == "not_allowed" and set(network.reached) <= {PUBLIC}
