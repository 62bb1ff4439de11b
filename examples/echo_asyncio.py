"""An echo server and three clients on one event loop."""

import asyncio
import contextlib

import rdmapy
from rdmapy import aio

CLIENTS = 3


async def echo(connection: aio.Connection) -> None:
    with connection, contextlib.suppress(rdmapy.Disconnected):
        while True:
            await connection.send(await connection.recv())


async def serve(listener: aio.Listener) -> None:
    tasks = [asyncio.create_task(echo(await listener.accept())) for _ in range(CLIENTS)]
    await asyncio.gather(*tasks)


async def call(address: tuple[str, int], number: int) -> None:
    async with aio.connect(*address) as connection:
        await connection.send(f"hello from client {number}".encode())
        print((await connection.recv(timeout=30)).decode())


async def main() -> None:
    async with aio.listen(rdmapy.local_addresses()[0], 0) as listener:
        calls = [call(listener.address, number) for number in range(CLIENTS)]
        await asyncio.gather(serve(listener), *calls)


asyncio.run(main())
