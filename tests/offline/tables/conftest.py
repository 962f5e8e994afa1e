import pytest

from ebbwatch.demo.records import simulate_records
from ebbwatch.models.folder import Model
from ebbwatch.offline.tables.train import train_table


@pytest.fixture(scope="session")
def subscribers():
    return simulate_records(900)


@pytest.fixture(scope="session")
def churn_folder(tmp_path_factory, subscribers):
    folder = tmp_path_factory.mktemp("tables") / "churn"
    train_table(subscribers, "churned", folder, folds=2, budget_seconds=3600)
    return folder


@pytest.fixture(scope="session")
def churn_model(churn_folder):
    return Model.load(churn_folder)
