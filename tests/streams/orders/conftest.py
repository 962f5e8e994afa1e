import pytest

from ebbwatch.demo.shop import simulate_shop
from ebbwatch.models.folder import Model
from ebbwatch.offline.customers.training import train
from tests.streams.orders.support import START


@pytest.fixture(scope="session")
def shop():
    """Longer than the ledger's span, so that orders fold."""
    return simulate_shop(START, 520, customers=500, seed=3)


@pytest.fixture(scope="session")
def model_folder(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers") / "model"
    train(shop.orders, folder, until="2024-01-01")
    return folder


@pytest.fixture(scope="session")
def model(model_folder):
    return Model.load(model_folder)
