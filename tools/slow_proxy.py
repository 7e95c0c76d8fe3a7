"""An HTTP proxy for tests and benchmarks, which delays, fails and lists the requests to a server on this machine.

Usage: slow_proxy.py PORT SERVER_PORT
`GET /_proxy?delay=0.03&failing=0.05&methods=PUT&status=503` sets it up, and returns the requests since the last such.
"""

import asyncio
import json
import random
import re
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

_LENGTH = re.compile(rb"(?im)^content-length: *(\d+)")
_CHUNKED = re.compile(rb"(?im)^transfer-encoding: *chunked")
_EXPECT = re.compile(rb"(?im)^expect:[^\n]*\n")
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}
_DROP = 0  # in the place of a status


def _response(status: int, body: bytes) -> bytes:
    return b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


class Proxy:
    def __init__(self, server_port: int) -> None:
        self._server_port, self._lots = server_port, random.Random(0)
        self._settings: dict[str, str] = {}
        self._requests: list[str] = []

    async def serve(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        to_server, answering = None, None
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                head, expectations = _EXPECT.subn(b"", await client.readuntil(b"\r\n\r\n"))
                to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n" * expectations)
                method, target = head.decode().split(" ", 2)[:2]
                if target.startswith("/_proxy"):
                    to_client.write(_response(200, json.dumps(self._requests).encode()))
                    self._settings, self._requests = dict(parse_qsl(urlsplit(target).query)), []
                    continue
                self._requests.append(f"{method} {target}")
                await asyncio.sleep(float(self._settings.get("delay", 0)))
                if (status := self._failure(method)) == _DROP:
                    break
                if status is not None:
                    async for _ in _body(head, client):
                        pass
                    error = f"<Error><Code>{_CODES[status]}</Code><Message>Injected</Message></Error>"
                    to_client.write(_response(status, error.encode() * (method != "HEAD")))
                    continue
                if to_server is None or answering is None or answering.done():
                    server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port, limit=1 << 20)
                    answering = asyncio.create_task(_pipe(server, to_client))
                to_server.write(head)
                async for data in _body(head, client):
                    to_server.write(data)
                    await to_server.drain()
        for writer in filter(None, (to_server, to_client)):
            writer.close()

    def _failure(self, method: str) -> int | None:
        settings = self._settings
        if method not in settings.get("methods", method) or self._lots.random() >= float(settings.get("failing", 0)):
            return None
        return int(settings["status"]) if "status" in settings else self._lots.choice([500, 503, _DROP])


async def _body(head: bytes, client: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """As it was sent."""
    left = int(length[1]) if (length := _LENGTH.search(head)) else 0
    while left:
        yield (data := await client.readexactly(min(left, 1 << 18)))
        left -= len(data)
    if _CHUNKED.search(head):
        while size := int((line := await client.readuntil(b"\r\n")).partition(b";")[0], 16):
            yield line + await client.readexactly(size + 2)
        while line.strip():  # trailers
            yield line
            line = await client.readuntil(b"\r\n")
        yield line


async def _pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(1 << 20):
            sink.write(data)
            await sink.drain()


async def main(port: int, server_port: int) -> None:
    server = await asyncio.start_server(Proxy(server_port).serve, "127.0.0.1", port, limit=1 << 20, backlog=1024)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
