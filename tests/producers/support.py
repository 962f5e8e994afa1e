from ebbwatch.state import open_store
from ebbwatch.streams.orders.queries import processors


def daily_revenue(settings):
    """Of all days and partitions, guests included, in minor units."""
    with open_store(settings) as store:
        return sum(each.books.daily_revenue()["revenue"].sum() for each in processors(store))
