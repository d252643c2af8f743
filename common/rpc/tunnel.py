"""One request and its response over a data stream. `Frame` in stower.proto gives the rules."""

import contextlib
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from stower.common.http.exchange import (
    Body,
    Handler,
    OutputGapError,
    Request,
    Response,
    chunks,
    respond,
)
from stower.common.rpc.stream import Stream
from stower.common.rpc.uplink import Uplink
from stower.common.runtime.waiting import Pipe, first_of, forever, spawn
from stower.proto.stower_pb2 import Frame, RequestHead, ResponseHead

# For these sizes, a data frame begins with a tag byte and a varint of three bytes.
_BULK_SIZES, _BULK_PREFIX = range(1 << 14, 1 << 21), 4
_END = Frame(end=True).SerializeToString()


async def call(uplink: Uplink, node: str, request: Request) -> Response:
    """Send a request to a node, through the master."""
    stream = uplink.call("Open", request.scope, bulk=True)
    head = RequestHead(
        node=node, method=request.method, target=request.target, headers=request.headers
    )
    upload = request.body
    if request.upgraded is not None:
        assert isinstance(upload, bytes)
        head.headers["upgrade"] = "tcp"
        head.body = upload
        upload = request.upgraded
    await stream.write(Frame(request=head).SerializeToString())

    async def send_upload() -> None:
        with contextlib.suppress(ConnectionError):
            await _write_body(stream, upload)

    request.scope.callback(spawn(send_upload()).cancel)
    answer = (await read_frame(stream, "response")).response
    return Response(answer.status, _read_body(stream), dict(answer.headers))


async def serve(uplink: Uplink, token: str, handler: Handler) -> None:
    """Dial the master, and answer the request that waits there under `token`."""
    with contextlib.ExitStack() as scope, contextlib.suppress(ConnectionError):
        stream = uplink.call("Serve", scope, bulk=True)
        await stream.write(Frame(token=token).SerializeToString())
        head = (await read_frame(stream, "request")).request
        request = Request.parse(head.method, head.target, dict(head.headers))
        scope.push(request.scope)
        upload: Pipe[bytes] = Pipe()
        if request.headers.pop("upgrade", None):
            request.body = head.body
            request.upgraded = upload
        else:
            request.body = upload
        await first_of(_listen(stream, upload), _answer(stream, handler, request, upload))


async def _listen(stream: Stream, upload: Pipe[bytes]) -> None:
    """Pass on what the caller sends, and return when the caller has hung up."""
    async for chunk in _read_body(stream):
        upload.put(chunk)
        await upload.drained()
    upload.end()
    await stream.read()


async def _answer(stream: Stream, handler: Handler, request: Request, upload: Pipe[bytes]) -> None:
    response = await respond(handler, request)
    head = ResponseHead(status=response.status, headers=response.headers)
    await stream.write(Frame(response=head).SerializeToString())
    await _write_body(stream, response.body)
    upload.end()
    await forever()  # Hanging up first could lose the frames that are in flight.


async def read_frame(stream: Stream, *kinds: str) -> Frame:
    return _parse(await stream.read(), kinds)


def _parse(data: bytes | None, kinds: tuple[str, ...]) -> Frame:
    try:
        frame = Frame.FromString(data or b"")
    except DecodeError:
        raise ConnectionError("a data stream sent a malformed frame") from None
    if frame.WhichOneof("kind") not in kinds:
        raise ConnectionError("the stream was cut short")
    return frame


def data_prefix(size: int) -> bytes:
    """Return the bytes before the data in a serialized `Frame(data=...)`: a tag and a varint.

    Going through protobuf would copy all bulk data twice more in each process.
    """
    prefix = bytearray([Frame.DATA_FIELD_NUMBER << 3 | 2])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


async def _read_body(stream: Stream) -> AsyncIterator[bytes]:
    while True:
        data = await stream.read()
        size = len(data or b"") - _BULK_PREFIX
        if data and size in _BULK_SIZES and data.startswith(data_prefix(size)):
            yield data[_BULK_PREFIX:]
        elif (frame := _parse(data, ("data", "end", "gap"))).end:
            return
        elif frame.gap:
            raise OutputGapError(frame.gap)
        else:
            yield frame.data


async def _write_body(stream: Stream, body: Body) -> None:
    try:
        async for chunk in chunks(body):
            await stream.write(data_prefix(len(chunk)) + chunk)
    except OutputGapError as error:
        await stream.write(Frame(gap=str(error)).SerializeToString())
    else:
        await stream.write(_END)
