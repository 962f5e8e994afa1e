import pytest

from ebbwatch.offline.traffic.train import train
from tests.streams.traffic.roads import at, simulated


@pytest.fixture(scope="session")
def road():
    return simulated(14)


@pytest.fixture(scope="session")
def model(road):
    return train(road.readings, None, road.sensors, road.incidents, until=at(7), quick=True)
