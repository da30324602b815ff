import asyncio
import random
import socket
from concurrent.futures import ThreadPoolExecutor

from slipstream_server.processes.channel import Channel, encode, receive_async


def test_more_than_the_socket_holds_arrives_whole_and_in_order():
    near, far = socket.socketpair()
    far.settimeout(30)
    rng = random.Random(0)
    with Channel(near, bytes) as sender, Channel(far, bytes) as receiver:
        for _ in range(3):
            pieces = [rng.randbytes(rng.randrange(20_000)) for _ in range(300)]
            for piece in pieces:
                sender.send(piece)
            assert [receiver.receive() for _ in pieces] == pieces


def test_a_message_that_is_cut_short_is_a_hang_up_for_both_kinds_of_receiver():
    def cut_short():
        near, far = socket.socketpair()
        with near:
            near.sendall(encode(b"whole") + encode(b"partial")[:-1])
        return far

    async def on_a_loop():
        reader, writer = await asyncio.open_unix_connection(sock=cut_short())
        messages = [message async for message in receive_async(reader.readexactly, bytes)]
        writer.close()
        return messages

    with Channel(cut_short(), bytes) as receiver:
        assert list(receiver) == asyncio.run(on_a_loop()) == [b"whole"]
        assert receiver.closed.is_set()


def test_closing_wakes_a_receiver_on_another_thread():
    near, far = socket.socketpair()
    with near, ThreadPoolExecutor(1) as pool:
        received = pool.submit((channel := Channel(far, bytes)).receive)
        channel.close()
        assert received.result(30) is None
