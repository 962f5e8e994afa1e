import logging
from pathlib import Path

import pytest


@pytest.fixture
def saved():
    """`saved(content)` writes text or bytes to a file in the test's folder, and gives its name."""

    def save(content, name="data.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save


@pytest.fixture
def said(caplog):
    """`said()` gives what the reader has told the user."""
    caplog.set_level(logging.INFO, "ebbwatch")
    return lambda: caplog.text


@pytest.fixture(autouse=True)
def _rejects_stay_in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
