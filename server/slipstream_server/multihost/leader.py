"""The first host's executor, which has every follower make each call that it makes."""

import threading
from collections.abc import Callable

from slipstream_engine.contract import Masks, PendingStep, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import progress
from slipstream_server.multihost import wire
from slipstream_server.multihost.member import Member, difference
from slipstream_server.multihost.rendezvous import gather
from slipstream_server.processes.channel import Message, frame
from slipstream_server.processes.control import Failed


class Leader:
    """Every host gets a step's whole result from its own chips, so followers send none back."""

    def __init__(self, member: Member, patience: float, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._is_over = threading.Event()
        with progress.waiting_for("the other hosts to join"):
            self._links = gather(member)
        for link in self._links:
            link.watch(self._lose, progress.note_progress)
        self._tell(wire.Load())
        try:
            # Followers hear of one another only through this host.
            with progress.listening(lambda _: self._tell(wire.Progress())):
                self._own, facts = member.load()
                with progress.waiting_for("the other hosts to load"):
                    loaded = [link.expect(wire.Loaded) for link in self._links]
            progress.enter_stage("comparing the hosts")
            for link, theirs in zip(self._links, loaded, strict=True):
                if refusal := difference(facts, theirs.facts, link.rank):
                    raise SetupError(refusal)
        except SetupError as error:
            self._end(Failed(str(error)))
            raise
        for link in self._links:
            link.patience = patience
        self._tell(wire.Serve())
        self.limits, self.info = self._own.limits, self._own.info

    def forward(self, plan: StepPlan) -> None:
        self._tell(wire.Forward(plan))
        self._own.forward(plan)

    def sample(self, plan: StepPlan, masks: Masks | None = None) -> PendingStep:
        self._tell(wire.Sample(dict(masks or {})))
        return self._own.sample(plan, masks)

    def lost_a_host(self) -> bool:
        """For a step that raised: the collective may have noticed a moment before the link."""
        return self._is_over.wait(1)

    def dismiss(self) -> None:
        self._end(wire.Stop())

    def _lose(self, cause: str) -> None:
        if not self._is_over.is_set():
            self._end(Failed(cause))
            self._on_loss(cause)

    def _end(self, last_word: Message) -> None:
        self._is_over.set()
        self._tell(last_word)

    def _tell(self, word: Message) -> None:
        framed = frame(word)
        for link in self._links:
            link.send(framed)
