"""The contract that both stores keep."""

import math
from dataclasses import replace

import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.settings import Settings
from ebbwatch.state import open_store
from ebbwatch.state.store import Checkpoint, Commit, PartitionId, ViewChange

SHARD, OTHER = PartitionId("orders", 0), PartitionId("orders", 1)


def commit(store, partition_id=SHARD, offset=1, **parts):
    claim = store.claim(partition_id)
    assert store.commit([Commit(partition_id, claim.epoch, claim.revision, offset, b"head", **parts)]) == [True]


def test_a_new_partition_is_empty(store):
    assert store.read(SHARD) == Checkpoint()
    assert store.checkpoints([SHARD, OTHER]) == [Checkpoint(), Checkpoint()]
    assert (store.outbox("l", [SHARD]), store.view(SHARD, "v"), store.top(SHARD, "v", 5)) == ({}, {}, [])


def test_the_log_grows_until_a_snapshot_replaces_it(store):
    commit(store, changes=[b"\x00\xff", b"b"])
    commit(store, offset=0, changes=[b"c"])
    saved = store.read(SHARD)
    assert (saved.revision, saved.offset, saved.metadata, saved.log) == (2, 0, b"head", [b"\x00\xff", b"b", b"c"])
    commit(store, offset=2**60 + 1, changes=[b"all"], snapshot=True)
    assert (store.read(SHARD).log, store.checkpoints([SHARD])[0].offset) == ([b"all"], 2**60 + 1)
    assert store.read(OTHER).log == []


def test_an_older_epoch_is_refused_and_writes_nothing(store):
    old, new, other = store.claim(SHARD), store.claim(SHARD), store.claim(OTHER)
    stale = Commit(SHARD, old.epoch, 0, 5, b"h", [b"x"], outbox={"l": [b"a"]}, views=[ViewChange("v", ["k"], ["1"])])
    assert store.commit([stale, Commit(OTHER, other.epoch, 0, 5, b"h")]) == [False, True]
    assert (store.read(SHARD), store.outbox("l", [SHARD]), store.view(SHARD, "v")) == (new, {}, {})
    assert store.commit([replace(stale, epoch=new.epoch)]) == [True]


def test_a_commit_sent_twice_counts_once(store):
    once = Commit(SHARD, store.claim(SHARD).epoch, 0, 5, b"h", [b"x"])
    assert store.commit([once, once]) == [True, False]
    assert store.read(SHARD).log == [b"x"]


def test_lanes_are_trimmed_apart_and_never_reuse_a_number(store):
    commit(store, outbox={"kept": [b"a"], "l": [b"a", b"b"]}, views=[ViewChange("v", ["k"], ["1"], [1.0])])
    sent = store.outbox("l", [SHARD, OTHER])[SHARD][-1][0]
    store.trim_outbox("l", {SHARD: sent})
    commit(store, outbox={"l": [b"c", "é".encode(), b"e"]})
    store.trim_outbox("l", {SHARD: sent})
    assert [message for _, message in store.outbox("l", [SHARD], limit=2)[SHARD]] == [b"c", "é".encode()]
    assert (store.outbox_depths("l", [SHARD, OTHER]), store.outbox_depths("kept", [SHARD])) == ([3, 0], [1])


def test_views_rank_remove_and_keep(store):
    commit(store, views=[ViewChange("v", ["a", "{b}", "c", "d"], ["A", "B", "C", "D"], [1.0, 2.5, 1.7e12, 4.0])])
    commit(store, views=[ViewChange("v", ["a"], ["A2"], [math.nan], removed=["d"])])
    assert store.view(SHARD, "v") == {"a": "A2", "{b}": "B", "c": "C"}
    assert store.top(SHARD, "v", 5) == [(1.7e12, "C"), (2.5, "B")]
    commit(store, views=[ViewChange("v", ["e"], ["E"], [3.0], keep=2)])
    assert store.view(SHARD, "v") == {"a": "A2", "c": "C", "e": "E"}
    assert (store.lookup(SHARD, "v", "e"), store.lookup(SHARD, "v", "{b}")) == ("E", None)


def test_a_commit_may_be_larger_than_luas_stack(store):
    keys = [str(number) for number in range(9_001)]
    commit(store, views=[ViewChange("v", keys, keys, list(map(float, keys)))])
    assert len(store.view(SHARD, "v")) == 9_001
    assert store.top(SHARD, "v", 1) == [(9_000, "9000")]


def test_shared_tables(store):
    assert [store.put_if_absent("t", "k", value) for value in (b"1", b"2")] == [b"1", b"1"]
    store.put("t", "other", b"\xff")
    store.delete("t", "k")
    assert (store.items("t"), store.get("t", "k")) == ({"other": b"\xff"}, None)
    assert store.keys("t") == ["other"]


def test_several_shared_tables_at_once(store):
    store.put_across({"a": {str(number): f"é{number}" for number in range(9_001)}, "b": {"k": "1"}, "c": {}})
    assert store.get_across({"b": ["k", "0"], "c": [], "a": ["9000"]}) == [b"1", None, "é9000".encode()]
    assert len(store.items("a")) == 9_001


def test_a_key_of_the_wrong_type_moves_neither_state_nor_offset(redis_url, namespace):
    with open_store(Settings(state=redis_url, namespace=namespace)) as store:
        claim = store.claim(SHARD)
        store.client.set(f"{namespace}:orders:{{0}}:v", "in the way")
        with pytest.raises(EbbwatchError, match="is a string, not a hash"):
            store.commit([Commit(SHARD, claim.epoch, 0, 9, b"h", [b"x"], views=[ViewChange("v", ["k"], ["1"])])])
        assert store.read(SHARD) == claim


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("redis://:secret@127.0.0.1:1", "Cannot use Redis at 127.0.0.1:1"),
        ("127.0.0.1:6379", "URL like redis://"),
        ("missing/state.db", "its folder exists"),
    ],
)
def test_a_wrong_address_says_what_to_do(state, message):
    with pytest.raises(EbbwatchError, match=message) as raised:
        open_store(Settings(state=state))
    assert "secret" not in str(raised.value)
