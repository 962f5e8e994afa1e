"""Who has been erased, for a process that remembers customers but owns no partition. It holds only keyed hashes."""

import secrets
from collections.abc import Collection
from hashlib import blake2b

from ebbwatch.state.registry import Registry
from ebbwatch.state.store import Store

_TABLE, _VERSION = "erased", "version"


def note_erased(store: Store, customer_id: str) -> None:
    store.put_many(_TABLE, {_hashes(store, [customer_id])[0]: b"1", _VERSION: secrets.token_bytes(8)})


def erasures_version(store: Store) -> bytes | None:
    """It changes with each erasure. None before the first."""
    return store.get(_TABLE, _VERSION)


def erased_among(store: Store, customer_ids: Collection[str]) -> set[str]:
    found = store.get_across({_TABLE: _hashes(store, customer_ids)}) if customer_ids else []
    return {customer_id for customer_id, noted in zip(customer_ids, found, strict=True) if noted}


def _hashes(store: Store, customer_ids: Collection[str]) -> list[str]:
    key = Registry(store).secret().encode()
    return [blake2b(each.encode(), key=key, digest_size=12).hexdigest() for each in customer_ids]
