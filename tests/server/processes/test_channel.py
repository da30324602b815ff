import asyncio
import random
import socket
import subprocess
import sys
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


FORKING = """
import os, sys, threading, time
from slipstream_server.processes.sandbox import Sandbox
call = Sandbox(os.system, 60, "--flag")
script = "touch began; until [ -e ended ]; do sleep 0.01; done; exit 3"
thread = threading.Thread(target=lambda: print(os.waitstatus_to_exitcode(call(script))))
thread.start()
while not os.path.exists("began"):
    time.sleep(0.01)
if not (child := os.fork()):
    sys.exit(0)
status = os.waitpid(child, 0)[1]
open("ended", "w").close()
thread.join()
print(status)
"""


def test_a_forked_child_that_exits_leaves_its_parents_sandbox_call_alone(tmp_path):
    words = [sys.executable, "-c", FORKING]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["3", "0"], done.stderr
