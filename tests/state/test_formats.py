"""State and models that an earlier release saved still load, and lead to the same results."""

import json
import zipfile

import pytest
import redis

from devtools.samples import ARCHIVES, go_on, restore_redis
from devtools.servers import Redis
from ebbwatch.consumers.rollout import check_model
from ebbwatch.events.stream import STREAMS
from ebbwatch.models import folder
from ebbwatch.models.folder import Model
from ebbwatch.settings import Settings
from ebbwatch.state import metadata, open_store
from ebbwatch.state.store import Commit, PartitionId


def test_the_current_formats_have_a_sample():
    assert (ARCHIVES / f"state-{metadata.FORMAT}-model-{folder.FORMAT}.zip").exists(), "run `make samples`"


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.zip")), ids=lambda path: path.stem)
@pytest.mark.parametrize("kept_in", ["sqlite", "redis"])
def test_a_saved_sample_goes_on_as_it_did(archive, kept_in, tmp_path, start_server):
    with zipfile.ZipFile(archive) as saved:
        saved.extractall(tmp_path)
    state = "state.db"
    if kept_in == "redis":
        state = start_server(Redis).url
        restore_redis(redis.Redis.from_url(state), (tmp_path / "redis.msgpack").read_bytes())
    with open_store(Settings(state=state)) as store:
        for stream in STREAMS:
            expected = json.loads((tmp_path / f"{stream}.expected.json").read_text())
            model = Model.load(tmp_path / "models" / stream)
            check_model(store, model)
            assert model.id == expected["model"]
            assert go_on(store, stream, (tmp_path / f"{stream}.jsonl").read_bytes().splitlines()) == expected


def test_state_of_a_later_format_is_refused_and_left_as_it_is(embedded_settings, cli):
    partition_id, later = PartitionId("orders", 0), json.dumps({"format": metadata.FORMAT + 1}).encode()
    with open_store(embedded_settings) as store:
        store.commit([Commit(partition_id, store.claim(partition_id).epoch, 0, 0, later, [b"unknown"])])
        assert "Upgrade ebbwatch" in cli("consume", "orders", "--drain", settings=embedded_settings, check=False).stderr
        assert (store.read(partition_id).metadata, store.read(partition_id).log) == (later, [b"unknown"])
