"""The first host's executor, which sends each plan to the followers before it runs it."""

import threading
from collections.abc import Callable

from slipstream_engine.contract import PendingStep, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import progress
from slipstream_server.multihost import wire
from slipstream_server.multihost.member import Member, difference
from slipstream_server.multihost.rendezvous import gather
from slipstream_server.processes.channel import Message, encode
from slipstream_server.processes.control import Failed


class Leader:
    """Every host gets a step's whole result from its own chips, so followers send none back."""

    def __init__(self, member: Member, timeout: float, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._is_over = threading.Event()
        with progress.waiting_for("the other hosts to join"):
            self._peers = gather(member)
        for peer in self._peers:
            peer.watch(self._lose, progress.note_progress)
        self._broadcast(wire.Load())
        try:
            # Followers hear of one another only through this host.
            with progress.listening(lambda _: self._broadcast(wire.Progress())):
                self._own, facts = member.load()
                with progress.waiting_for("the other hosts to load"):
                    loaded = [peer.expect(wire.Loaded) for peer in self._peers]
            progress.enter_stage("comparing the hosts")
            for peer, theirs in zip(self._peers, loaded, strict=True):
                if refusal := difference(facts, theirs.facts, peer.rank):
                    raise SetupError(refusal)
        except SetupError as error:
            self._end(Failed(str(error)))
            raise
        for peer in self._peers:
            peer.timeout = timeout
        self._broadcast(wire.Serve())
        self.limits, self.info = self._own.limits, self._own.info

    def execute(self, plan: StepPlan) -> PendingStep:
        self._broadcast(wire.Execute(plan))
        return self._own.execute(plan)

    def lost_a_host(self) -> bool:
        """After a failed step it waits a moment, since a collective may notice a loss first."""
        return self._is_over.wait(1)

    def stop_followers(self) -> None:
        self._end(wire.Stop())

    def _lose(self, cause: str) -> None:
        if not self._is_over.is_set():
            self._end(Failed(cause))
            self._on_loss(cause)

    def _end(self, last_message: Message) -> None:
        self._is_over.set()
        self._broadcast(last_message)

    def _broadcast(self, message: Message) -> None:
        data = encode(message)  # A plan is large, so it is encoded only once.
        for peer in self._peers:
            peer.send_encoded(data)
