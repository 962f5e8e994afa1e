"""`consume records --scores`: each record's score and reasons, which cost too much to work out unasked."""

from pathlib import Path

import msgspec

from ebbwatch.engine.processor import Setup
from ebbwatch.errors import EbbwatchError
from ebbwatch.models.tables.scorer import score_records
from ebbwatch.streams.records.spec import RECORDS, Records


class ScoresFile:
    """Appends before the commit, so a crash may repeat lines and loses none."""

    def __init__(self, path: Path, stream: str) -> None:
        if stream != RECORDS.name:
            raise EbbwatchError("--scores is for records. Leave it out.")
        if path.suffix.lower() not in (".jsonl", ".ndjson", ""):
            raise EbbwatchError(f"--scores appends JSON lines. Name a file such as {path.stem}.jsonl.")
        self._path = path
        self._append(b"")

    def __call__(self, setup: Setup, records: Records) -> None:
        assert setup.model  # the processor refuses to start without one
        results = zip(records.entity.to_list(), score_records(setup.model, records.fields.tolist()), strict=True)
        lines = [result | {"id": record_id, "model": setup.model.id} for record_id, result in results]
        self._append(msgspec.json.Encoder().encode_lines(lines))

    def _append(self, lines: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(lines)
        except OSError as error:
            raise EbbwatchError(f"Cannot write {self._path}: {error.strerror}. Check the path and the disk.") from None
