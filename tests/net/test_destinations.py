"""Address rules, on strings and a mock resolver. Nothing here opens a connection."""

import pytest

from npamp_guard.core.errors import NotDelivered, Refused
from npamp_guard.core.messages import Request
from npamp_guard.net.destinations import Destinations, OwnListeners
from npamp_guard.settings.values import Address

LINK_LOCAL = "169.254.7.7"


def destinations(upstreams=("**",), **names):
    async def resolve(host):
        if host not in names:
            raise OSError
        return names[host].pop(0)

    own = OwnListeners()
    own.add(Address("127.0.0.1", 7443))
    own.add(Address("127.0.0.1", 8470), sealed=True)
    return Destinations(upstreams, (), own, resolve)


async def addresses(known, host, port=80):
    return await known.addresses(Request("GET", "http", host, port, "/"), 1)


@pytest.mark.parametrize(
    "host",
    [
        LINK_LOCAL,
        "0xa9fe0707",
        "2851997447",
        "169.254.1799",
        "::ffff:a9fe:707",
        "64:ff9b::a9fe:707",
        "fe80::1",
    ],
)
async def test_a_wildcard_covers_no_spelling_of_a_link_local_address(host):
    with pytest.raises(Refused, match="link-local"):
        await addresses(destinations(), host)


async def test_a_name_is_refused_if_any_of_its_addresses_is():
    with pytest.raises(Refused, match="link-local"):
        await addresses(destinations(site=[["192.0.2.1", LINK_LOCAL]]), "site")


async def test_the_address_that_was_checked_is_the_one_to_dial():
    rebinding = destinations(site=[["192.0.2.1"], [LINK_LOCAL]])
    assert [await addresses(rebinding, "site") for _ in range(2)] == [["192.0.2.1"]] * 2


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "0.0.0.0", "2130706433", "::ffff:127.0.0.1", "site"]
)
async def test_the_guards_own_listener_is_refused(host):
    with pytest.raises(Refused, match="own listeners"):
        await addresses(destinations(site=[["127.0.0.1"]]), host, 7443)


async def test_an_exact_name_opens_an_internal_address_but_never_the_console():
    named = destinations([f"http://{LINK_LOCAL}/**", "http://127.0.0.1:7443/**", "http://127.0.0.1:8470/**"])
    assert await addresses(named, LINK_LOCAL) == [LINK_LOCAL]
    assert await addresses(named, "127.0.0.1", 7443) == ["127.0.0.1"]
    with pytest.raises(Refused, match="console"):
        await addresses(named, "127.0.0.1", 8470)
    with pytest.raises(Refused, match="link-local"):
        await addresses(destinations(["http://169.254.*/**"]), LINK_LOCAL)


async def test_a_name_outside_the_upstreams_is_not_even_resolved():
    with pytest.raises(Refused, match="upstreams"):
        await addresses(destinations([]), "unknown")
    with pytest.raises(NotDelivered, match="does not resolve"):
        await addresses(destinations(), "unknown")
