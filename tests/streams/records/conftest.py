from tests.offline.tables.conftest import churn_folder, churn_model, subscribers  # noqa: F401
