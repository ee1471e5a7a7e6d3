import pytest

from npamp_guard.core.messages import Request
from npamp_guard.net.corporate_proxy import ProxyChoice
from npamp_guard.settings.model import Outbound


@pytest.mark.parametrize(
    ("entry", "host", "direct"),
    [
        ("example.com", "a.example.com", True),
        ("example.com", "notexample.com", False),
        (" 10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("a.example:80", "a.example", True),
        ("a.example:81", "a.example", False),
        ("::1", "::1", True),
        ("http://", "a.example", True),
        ("https://", "a.example", False),
    ],
)
def test_no_proxy(entry, host, direct):
    choose = ProxyChoice(Outbound(proxy="http://proxy.example:3128", no_proxy=(entry,)))
    request = Request(method="GET", scheme="http", host=host, port=80, target="/", headers=(), body=b"")
    assert (choose(request) is None) is direct
