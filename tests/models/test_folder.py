import numpy as np
import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.models.folder import Manifest, Model


@pytest.fixture
def folder(tmp_path):
    Model(Manifest(stream="orders", algorithm="test", features=["a", "b"]), {"w": np.arange(4.0)}).save(tmp_path / "m")
    return tmp_path / "m"


def test_a_model_comes_back_whole_and_can_be_replaced(folder):
    model = Model.load(folder, "orders")
    assert (model.manifest.features, model.arrays["w"].tolist()) == (["a", "b"], [0, 1, 2, 3])
    Model(model.manifest, {"v": np.zeros(1)}).save(folder)
    assert Model.load(folder).id != model.id
    assert sorted(path.name for path in folder.parent.rglob("*")) == ["m", "manifest.json", "v.npy"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("w.npy", lambda data: data[:-8], "w.npy is missing or was changed"),
        ("manifest.json", lambda data: data[:50], "damaged"),
        ("manifest.json", lambda data: data.replace(b'"a"', b'"b"'), "changed after training"),
        ("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "Upgrade ebbwatch"),
    ],
)
def test_a_damaged_model_is_refused(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(EbbwatchError, match=message):
        Model.load(folder)


def test_a_model_for_another_stream_is_refused(folder):
    with pytest.raises(EbbwatchError, match="Give one for traffic"):
        Model.load(folder, "traffic")


def test_saving_never_destroys_the_users_files(folder):
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(EbbwatchError, match="something other than a model"):
        Model.load(folder).save(folder)
    assert (folder / "notes.txt").read_text() == "mine"


def test_objects_cannot_be_saved():
    with pytest.raises(ValueError, match="allow_pickle"):
        Model(Manifest(stream="orders", algorithm="test"), {"w": np.array([{}])}).save("m")
