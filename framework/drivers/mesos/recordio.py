"""RecordIO: a length in decimal, a newline, and that many bytes. Chunks may end anywhere."""

from collections.abc import AsyncIterator

from stower.common.http.exchange import Body, chunks

LARGEST_RECORD = 512 << 20
_LONGEST_HEADER = 20


async def records(body: Body) -> AsyncIterator[bytes]:
    data = bytearray()
    async for chunk in chunks(body):
        data += chunk
        while (end := data.find(b"\n", 0, _LONGEST_HEADER)) >= 0 or len(data) >= _LONGEST_HEADER:
            if end < 0 or not data[:end].isdigit() or (size := int(data[:end])) > LARGEST_RECORD:
                raise ConnectionError("its reply is malformed: it is not RecordIO")
            if len(data) <= end + size:
                break
            yield bytes(data[end + 1 : end + 1 + size])
            del data[: end + 1 + size]
