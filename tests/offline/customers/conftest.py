from tests.streams.orders.conftest import model, model_folder, shop  # noqa: F401
