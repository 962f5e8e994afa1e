"""One step's commits on their way to the store."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

from ebbwatch.events.alerts import Alert
from ebbwatch.state.store import Commit, Store

EARLY_BYTES = 256 << 10  # less is not worth a call of its own
_VIEW_ROW_BYTES = 300


@dataclass
class Committed:
    commits: list[Commit] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    arrivals_ms: list[int] = field(default_factory=list)  # of the messages behind those alerts
    fenced: list[int] = field(default_factory=list)  # partitions whose commit was refused; they are released


class CommitPipeline:
    """Large commits leave early, on another thread, so that a server stores one partition while we process the next."""

    def __init__(self, store: Store, thread: Executor) -> None:
        self._store, self._thread = store, thread
        self._added: list[tuple[Commit, list[Alert], list[int]]] = []
        self._waiting: list[Commit] = []
        self._waiting_bytes = 0
        self._sent: list[Future[list[bool]]] = []

    def add(self, commit: Commit, alerts: list[Alert], arrivals_ms: list[int]) -> None:
        self._added.append((commit, alerts, arrivals_ms))
        self._waiting.append(commit)
        rows = sum(len(change.keys) for change in commit.views)
        self._waiting_bytes += sum(map(len, commit.changes)) + rows * _VIEW_ROW_BYTES
        if self._store.is_server and self._waiting_bytes >= EARLY_BYTES:
            self._sent.append(self._thread.submit(self._send, self._waiting, self._sent[-1:]))
            self._waiting, self._waiting_bytes = [], 0

    def finish(self) -> Committed:
        accepted = [answer for sent in self._sent for answer in sent.result()]
        if self._waiting:
            accepted += self._store.commit(self._waiting)
        result = Committed()
        for (commit, alerts, arrivals_ms), is_accepted in zip(self._added, accepted, strict=True):
            if is_accepted:
                result.commits.append(commit)
                result.alerts += alerts
                result.arrivals_ms += arrivals_ms
            else:
                result.fenced.append(commit.partition_id.partition)
        return result

    def _send(self, commits: list[Commit], before: list[Future[list[bool]]]) -> list[bool]:
        for sent in before:
            sent.result()  # after one failure the rest fail at once, and do not each wait for a server that is away
        return self._store.commit(commits)
