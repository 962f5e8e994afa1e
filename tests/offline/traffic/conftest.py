from tests.streams.traffic.conftest import model, road  # noqa: F401
