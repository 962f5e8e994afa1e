"""A model is an immutable folder: a JSON manifest beside NumPy arrays. Nothing in it is pickled."""

import io
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.sensors import Sensor, SensorMap
from ebbwatch.models.site import Site

FORMAT = 1
MANIFEST = "manifest.json"

Arrays = Mapping[str, NDArray[Any]]
Parsed = TypeVar("Parsed")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    stream: str
    algorithm: str
    features: list[str] = []
    thresholds: dict[str, float] = {}
    metrics: dict[str, Any] = {}
    span: tuple[datetime, datetime] | None = None  # of the training data
    site: Site = Site()
    sensors: list[Sensor] = []
    parameters: dict[str, Any] = {}  # whatever else this kind of model needs
    checksums: dict[str, str] = {}  # SHA-256 of each array's file; filled in on saving
    id: str = ""  # a checksum of all the above; filled in on saving


@dataclass(frozen=True, eq=False)
class Model:
    manifest: Manifest
    arrays: Arrays
    _parsed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def id(self) -> str:
        return msgspec.json.decode(self.files[MANIFEST], type=Manifest).id

    @cached_property
    def sensors(self) -> SensorMap:
        return SensorMap(self.manifest.sensors)

    @cached_property
    def files(self) -> dict[str, bytes]:
        files = {f"{name}.npy": _to_npy(array) for name, array in self.arrays.items()}
        checksums = {name: sha256(content).hexdigest() for name, content in files.items()}
        fields = msgspec.json.decode(msgspec.json.encode(self.manifest)) | {"checksums": checksums}
        return files | {MANIFEST: msgspec.json.format(msgspec.json.encode(fields | {"id": _checksum(fields)}))}

    def parsed(self, parse: Callable[[Self], Parsed]) -> Parsed:
        """`parse(self)`, worked out once and shared by all the partitions that use this model."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        return self._parsed[parse]  # type: ignore[no-any-return]

    def section(self, prefix: str) -> dict[str, NDArray[Any]]:
        return section_of(prefix, self.arrays)

    def save(self, folder: str | Path) -> None:
        """Write the folder whole, replacing an earlier model there and nothing else."""
        folder = check_destination(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f".{folder.name}-"))
        (staging / "new").mkdir()
        for name, content in self.files.items():
            (staging / "new" / name).write_bytes(content)
        if folder.exists():
            folder.rename(staging / "old")
        (staging / "new").rename(folder)
        shutil.rmtree(staging)

    @classmethod
    def load(cls, folder: str | Path, stream: str | None = None) -> Self:
        """Read and check a folder. `stream` is the kind of model that the caller needs."""
        folder = Path(folder)
        if not (folder / MANIFEST).is_file():
            raise EbbwatchError(f"There is no model in {folder}. Give the folder that `train --model` wrote.")
        paths = [folder / MANIFEST, *folder.glob("*.npy")]
        model = cls.of_files({path.name: path.read_bytes() for path in paths}, str(folder))
        if stream not in (None, model.manifest.stream):
            raise EbbwatchError(f"The model in {folder} scores {model.manifest.stream}. Give one for {stream}.")
        return model

    @classmethod
    def given(cls, model: "Model | str | Path", stream: str) -> "Model":
        """A job takes a model or its folder."""
        return model if isinstance(model, Model) else cls.load(model, stream)

    @classmethod
    def of_files(cls, files: Mapping[str, bytes], place: str) -> Self:
        try:
            fields = msgspec.json.decode(files[MANIFEST], type=dict[str, Any])
            if fields.get("format") != FORMAT:
                raise EbbwatchError(
                    f"The model in {place} has format {fields.get('format')}, and this release reads format {FORMAT}. "
                    "Upgrade ebbwatch, or train a new model."
                )
            manifest = msgspec.convert(fields, Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(error, place) from None
        if manifest.id != _checksum(fields):
            raise damaged(f"{MANIFEST} was changed after training", place)
        for name, checksum in manifest.checksums.items():
            if sha256(files.get(name, b"")).hexdigest() != checksum:
                raise damaged(f"{name} is missing or was changed", place)
        arrays = {name.removesuffix(".npy"): np.load(io.BytesIO(files[name])) for name in manifest.checksums}
        model = cls(manifest, arrays)
        # Keep the bytes as they were saved, so that the id holds in a release whose manifest has more fields.
        vars(model)["files"] = {name: files[name] for name in (*manifest.checksums, MANIFEST)}
        return model


def in_section(prefix: str, arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def section_of(prefix: str, arrays: Arrays) -> dict[str, NDArray[Any]]:
    """The inverse of `in_section`."""
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def damaged(fault: object, place: str | None = None) -> EbbwatchError:
    where = f" in {place}" if place else ""
    return EbbwatchError(f"The model{where} is damaged: {fault}. Copy it again, or train a new one.")


def check_destination(folder: str | Path) -> Path:
    """Refuse a place where saving would destroy the user's files. Trainers call it before they start."""
    folder = Path(folder).resolve()
    if folder.exists() and not (folder.is_dir() and {path.name for path in folder.iterdir()} <= _model_files(folder)):
        raise EbbwatchError(f"{folder} holds something other than a model. Give --model a new or empty folder.")
    return folder


def _model_files(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest).checksums}
    except (OSError, ValueError, msgspec.DecodeError):
        return set()


def _checksum(manifest: dict[str, Any]) -> str:
    return sha256(msgspec.json.encode(manifest | {"id": ""}, order="sorted")).hexdigest()[:12]


def _to_npy(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
