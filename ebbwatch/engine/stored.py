"""Rebuilding partitions from the store, for their owner or for a reader."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ebbwatch.engine.partition import Partition
from ebbwatch.engine.processor import Processor, Setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.events.decoding import E
from ebbwatch.events.texts import Texts
from ebbwatch.state.catalogue import Catalogue
from ebbwatch.state.head import Head
from ebbwatch.state.journal import Journal
from ebbwatch.state.store import Shard, Store


class Setups:
    """The Setup that a head names. Partitions with the same one share it."""

    def __init__(self, store: Store) -> None:
        self.catalogue = Catalogue(store)
        self._known: dict[bytes, Setup] = {}

    def of(self, head: Head) -> Setup:
        key = msgspec.json.encode([head.model, head.site_choices, head.sensors])
        if key not in self._known:
            model = self.catalogue.model(head.model) if head.model else None
            sensors = self.catalogue.sensors(head.sensors) if head.sensors else None
            self._known[key] = Setup(model, head.site_choices, sensors)
        return self._known[key]

    def square_models(self, needed: set[str]) -> None:
        self._known = {key: each for key, each in self._known.items() if not each.model or each.model.id in needed}
        self.catalogue.square_models(needed)


@contextmanager
def trying_model(setup: Setup) -> Iterator[None]:
    """A model whose checksums hold may still lack what this release needs. That refuses it; it stops no worker."""
    try:
        yield
    except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
        if not setup.model:
            raise
        raise EbbwatchError(
            f"Model {setup.model.id} cannot score ({type(error).__name__}: {error}). Train it again with this release."
        ) from None


def stored_setup(store: Store, stream: str) -> Setup:
    """What the stream's consumers use; the empty Setup if none has run."""
    setups = Setups(store)
    heads = [checkpoint.head for checkpoint in store.heads(setups.catalogue.shards(stream)) if checkpoint.head]
    return setups.of(Head.decode(heads[0])) if heads else Setup()


def used_shards(store: Store, stream: str) -> list[Shard]:
    if shards := Catalogue(store).shards(stream):
        return shards
    raise EbbwatchError(
        f"The store holds no {stream} yet. Run `ebbwatch consume {stream}`, "
        "or check EBBWATCH_STATE and EBBWATCH_NAMESPACE."
    )


def shard_of(store: Store, kind: type[Processor[E]], entity: str, setup: Setup) -> Shard:
    """Where an entity's state is. Only readings need the real `setup`, for its sensor map."""
    shards = used_shards(store, kind.stream.name)
    return shards[int(kind.partitions(Texts.of([entity]), setup, len(shards))[0])]


def read_partitions(
    store: Store, kind: type[Processor[E]], shards: list[Shard] | None = None
) -> Iterator[Partition[E]]:
    """A private copy of each partition that has had a commit, one at a time."""
    setups = Setups(store)
    for shard in shards or used_shards(store, kind.stream.name):
        checkpoint = store.read(shard)
        if checkpoint.head:
            yield Partition(kind, setups.of(Head.decode(checkpoint.head)), Journal(checkpoint.log).state)
