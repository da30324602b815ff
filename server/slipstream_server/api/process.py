"""A front end's process. It reads the tokenizer while the replicas load, and then takes orders."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator, Sequence

import uvloop

from slipstream_engine.errors import SetupError
from slipstream_server.api.front_end import listening, make_service
from slipstream_server.api.ports import reserve_ports
from slipstream_server.errors import Unavailable
from slipstream_server.launch.front_ends import Setting
from slipstream_server.processes import control
from slipstream_server.processes.channel import frame, take_frames
from slipstream_server.processes.spawn import become_child
from slipstream_server.routing.balancer import Seat
from slipstream_server.routing.replica_client import Replica
from slipstream_server.service.model_text import ModelText, read_text_of
from slipstream_server.telemetry.logs import start_logging

# At Python's 700, a deep queue's objects would be walked again and again while they wait.
_YOUNG_OBJECTS = 20_000


async def _serve(
    setting: Setting,
    seat: Seat,
    text: ModelText,
    supervisor: socket.socket,
    doors: Sequence[socket.socket],
) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=supervisor)
    orders, options = _orders(reader), setting.options
    if not isinstance(opening := await anext(orders, None), control.Open):
        return
    replicas = list(map(Replica, doors, opening.engines))  # A fallback leaves doors to spare.
    service = make_service(setting.model, text, setting.defaults, options, replicas, seat)

    async def beat() -> None:  # From the event loop, so that it stops if that does.
        while not writer.is_closing():
            writer.write(frame(control.Beat()))
            await asyncio.sleep(control.BEAT_SECONDS)

    async def cut_short() -> None:
        await anext(orders, None)
        service.fail_all(Unavailable("the server was shut down"))

    if not seat.restarts:
        service.metrics.model_load_seconds.set(time.monotonic() - setting.started)
    try:
        async with listening(service, reserve_ports(options, shared=seat.of > 1), options):
            if not seat.restarts:
                service.metrics.start_up_seconds.set(time.monotonic() - setting.started)
            gc.freeze()  # Or each full collection would walk all that start-up made.
            gc.set_threshold(_YOUNG_OBJECTS)
            writer.write(frame(control.Ready()))
            tasks = [asyncio.create_task(beat())]
            await anext(orders, None)
            tasks.append(asyncio.create_task(cut_short()))
    except SetupError as error:
        writer.write(frame(control.Failed(str(error))))
    writer.close()
    await writer.wait_closed()


async def _orders(reader: asyncio.StreamReader) -> AsyncIterator[control.Order]:
    received = bytearray()
    while chunk := await reader.read(2**16):
        received += chunk
        for body in take_frames(received):
            yield control.decode_order(body)


def main() -> None:
    (setting, seat), (supervisor, *doors) = become_child()
    options = setting.options
    start_logging(options.log_format, logging.ERROR)  # The supervisor has read these, and said so.
    try:
        text = read_text_of(setting.checkpoint, options.chat_template, options)
    except SetupError as error:
        return supervisor.sendall(frame(control.Failed(str(error))))
    level = logging.INFO if seat.number == 0 else logging.WARNING
    start_logging(options.log_format, level, requests=options.enable_log_requests)
    uvloop.run(_serve(setting, seat, text, supervisor, doors))


if __name__ == "__main__":
    main()
