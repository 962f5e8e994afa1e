"""The commonest reasons among the latest rejected events."""

import re
from collections import defaultdict

from ebbwatch.consumers.rejects import latest_rejects
from ebbwatch.events.alerts import Reject
from ebbwatch.log.dead_letters import customers_in
from ebbwatch.settings import Settings
from ebbwatch.state.erased import erased_among
from ebbwatch.state.store import Store

LATEST_REJECTS = 2_000
SHOWN_REASONS = 6


def commonest_rejects(settings: Settings, store: Store) -> list[tuple[int, Reject]]:
    """How many there are for each reason, and the last of them. Reasons that differ only in a number are one."""
    latest = [(reject, customers_in(reject)) for reject in latest_rejects(settings, LATEST_REJECTS)]
    # An erased customer's rejects stay until a consumer has removed them.
    erased = erased_among(store, {customer for _, named in latest for customer in named if customer})
    alike: dict[tuple[str, str], list[Reject]] = defaultdict(list)
    for reject, named in latest:
        if not named & erased:
            alike[reject.stream, re.sub(r"\d+", "", reject.reason)].append(reject)
    return [(len(each), each[-1]) for each in sorted(alike.values(), key=len, reverse=True)[:SHOWN_REASONS]]
