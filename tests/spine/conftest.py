import pytest

from ebbwatch.state import open_store


@pytest.fixture(params=["sqlite", "redis"])
def store(request, embedded_settings):
    if request.param == "redis":
        embedded_settings.state = request.getfixturevalue("redis_url")
    with open_store(embedded_settings) as store:
        yield store
