import random
import socket

from slipstream_server.processes.outbox import Outbox


def test_more_than_the_socket_holds_arrives_whole_and_in_order():
    near, far = socket.socketpair()
    outbox, rng = Outbox(near), random.Random(0)
    with near, far, far.makefile("rb") as reader:
        far.settimeout(30)
        for _ in range(3):
            pieces = [rng.randbytes(rng.randrange(1, 20_000)) for _ in range(300)]
            for piece in pieces:
                outbox.send(piece)
            assert reader.read(sum(map(len, pieces))) == b"".join(pieces)
