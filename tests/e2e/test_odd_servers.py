"""Responses that are legal but rare pass; those that are not legal never look like an answer."""

import httpx
import pytest

from tests.harness import wait_for

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def client(module_lab):
    return module_lab.enter_context(module_lab.guard().client())


def saying(lab, data, *, piece=1 << 20):
    def answer(exchange):
        for start in range(0, len(data), piece):
            exchange.socket.sendall(data[start : start + piece])
        exchange.cut()

    return lab.raw(answer).origin


@pytest.mark.parametrize("piece", [1, 1 << 20])
@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK,
        CHUNKED + b"1;note=x\r\no\r\n1\r\nk\r\n0\r\nLink: </a>\r\n\r\n",
        b"HTTP/1.0 200\r\n\r\nok",
        OK.replace(b"\r", b""),
        OK + OK.replace(b"ok", b"no"),
        OK.replace(b"2\r\n", b"2, 2\r\nContent-Length: 02\r\nX-Folded: \x01\r\n\tb\r\n"),
        CHUNKED.replace(b"OK", b"OK\r\nContent-Length: 9") + b"2 \r\nok\r\n0\r\n\r\n",
    ],
    ids=[
        "interim",
        "extensions",
        "HTTP/1.0",
        "bare line feeds",
        "a second response",
        "repeats",
        "two framings",
    ],
)
def test_a_rare_response_passes(client, lab, data, piece):
    response = client.get(saying(lab, data, piece=piece))
    assert (response.status_code, response.text, "Link" in response.headers) == (200, "ok", False)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"hello\r\n\r\n",
        OK[:-1],
        OK.replace(b"2\r\n", b"2\r\nContent-Length: 3\r\n"),
        CHUNKED.replace(b"chunked", b"gzip, chunked") + b"0\r\n\r\n",
        CHUNKED + b"2\r\nok\r\nzz\r\n",
        CHUNKED + b"2\r\nok\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 100_000 + b"\r\n",
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: other\r\n\r\nok",
    ],
    ids=range(9),
)
def test_a_broken_response_is_an_error(client, lab, data):
    with pytest.raises(
        (httpx.HTTPStatusError, httpx.RemoteProtocolError), match=r"502|incomplete|peer closed"
    ):
        client.get(saying(lab, data)).raise_for_status()


def test_over_tls_a_body_may_end_with_the_connection(lab):
    def answer(exchange):
        exchange.socket.sendall(b"HTTP/1.0 200 OK\r\n\r\nok")
        exchange.cut()

    authority = lab.authority()
    with lab.guard(outbound={"ca": str(authority.path)}).client() as client:
        assert client.get(lab.raw(answer, tls=authority.context()).origin).text == "ok"


def test_what_a_server_says_unasked_is_not_the_next_answer(client, lab):
    def answer(exchange):
        exchange.reply(exchange.request.target)
        exchange.socket.sendall(OK)
        exchange.caller_left()
        hung_up.append(True)

    hung_up, server = [], lab.raw(answer)
    assert client.get(f"{server.origin}/first").text == "/first"
    wait_for(lambda: hung_up, "the guard to drop the connection")
    assert client.get(f"{server.origin}/second").text == "/second"
