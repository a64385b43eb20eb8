"""A TCP relay on loopback that stands for a distant server: it delays all bytes, and limits no bandwidth."""

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

_READ_BYTES = 1 << 20


@contextlib.contextmanager
def relay(port: int, round_trip: float) -> Iterator[str]:
    """An address that reaches `port` of this machine `round_trip` seconds later. It is a process, to share no GIL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(port, round_trip / 2, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"127.0.0.1:{ours.recv()}"
    finally:
        process.terminate()
        process.join()


def _run(port: int, delay: float, pipe: Connection) -> None:
    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=_READ_BYTES)
        await asyncio.gather(_forward(reader, far_writer, delay), _forward(far_reader, writer, delay))

    async def serve() -> None:
        async with await asyncio.start_server(connected, "127.0.0.1", 0, limit=_READ_BYTES) as server:
            pipe.send(server.sockets[0].getsockname()[1])
            with contextlib.suppress(EOFError):
                await asyncio.to_thread(pipe.recv)  # until the benchmark has gone

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())


async def _forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    travelling: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def receive() -> None:
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(_READ_BYTES):
                travelling.put_nowait((time.monotonic() + delay, data))
        travelling.put_nowait((0.0, b""))

    async def deliver() -> None:
        with contextlib.closing(writer):
            while (sent := await travelling.get())[1]:
                await asyncio.sleep(sent[0] - time.monotonic())
                writer.write(sent[1])

    await asyncio.gather(receive(), deliver())
