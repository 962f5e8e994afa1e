"""The compiled loop: book each order, and between orders visit the customers whose slice of the day has come."""

import math
from typing import Any, NamedTuple

import numpy as np

from ebbwatch.compiled import Bools, Bytes, Ints, Rows, inplace_kernel, subkernel
from ebbwatch.events.times import DAY, LATEST, MINUTE, NEVER, NO_TIME
from ebbwatch.models.customers.ledger import (
    ADDED,
    CHANGED,
    NONE,
    SPAN,
    Ledger,
    Postings,
    book,
    fold,
    lookup_is_full,
    take,
)
from ebbwatch.models.customers.profiles import WINDOW_DAYS, describe
from ebbwatch.models.customers.watch import LEAST_GAPS, USUAL, judge, patience_days, shop_pace

SLOT_MS = 10 * MINUTE
SLOTS = DAY // SLOT_MS
FRESH_MS = 7 * DAY  # an older order is booked, but it is too late to raise an alert
# Churn alerts are rationed to a daily share of a partition's customers; the rest wait their turn.
DAILY_SHARE, LONGEST_WAIT_MS, ALERTS_AT_ONCE = 0.01, 2 * DAY, 4
# While the whole shop is silent, nobody is overdue until this many times their patience, and then at a trickle.
SILENT_PATIENCE, SILENT_DAILY_SHARE, SILENT_LONGEST_WAIT_MS = 4, 0.001, 14 * DAY
LEAP_MS = SPAN - max(WINDOW_DAYS) * DAY  # folding early by less than this changes no window
GUEST = 4  # beside what `book` returns

# Each slice of the day has a chain of customers. Its links are small, so that passing over them is cheap.
SLOT = np.dtype([("first", "<i4")])
LINK = np.dtype([("next", "<i4"), ("due", "<i4")])  # a visit before slice number `due` has nothing to do
NOT_DUE = 2**31 - 1
SWEEP = np.dtype(
    [
        ("next", "<i8"),  # when the next slice is due
        ("started", "?"),
        ("visiting", "<i4"),  # where a slice was interrupted; NONE between batches
        ("customers", "<i4"),
        ("ration_spent_until", "<i8"),
        ("trickle_spent_until", "<i8"),
        ("quiet_until", "<i8"),  # the end of loaded history
        # Folding cannot be undone, so time that the clock has leapt over does not age an order until `leapt_until`.
        ("clock", "<i8"),
        ("leapt", "<i8"),
        ("leapt_until", "<i8"),
        # Guests have no ledger. These spans keep a file that is loaded again from adding to the takings again.
        ("guests_loaded_before", "<i8"),
        ("guests_loaded", "<i8"),
        ("first_live_guest", "<i8"),
        ("last_live_guest", "<i8"),  # only from format 1, which kept no record of the guests a week before it
        ("guests_seen", "<i8"),
    ]
)
BLANK_SWEEP = {"next": NEVER, "visiting": NONE, "first_live_guest": NEVER} | dict.fromkeys(
    ("quiet_until", "clock", "guests_loaded_before", "guests_loaded", "last_live_guest"), NO_TIME
)
GUEST_ORDER = np.dtype([("identity", "<i8")])  # a ring of the latest, so that an update counts once if its day moves
GUEST_ORDERS = 1_024

# What the loop tells the processor, which words the alerts.
OVERDUE, RETURNED, GONE, UNUSUAL, MORE_UNUSUAL, SETTLED = range(6)
NOTICE = np.dtype(
    [(name, "<i8") for name in ("what", "customer", "time", "started", "cause", "row")]
    + [("seen", "<f8"), ("usual", "<f8")]
)
MOST_NOTICES_A_STEP = 3


class Watchlist(NamedTuple):
    watches: Rows
    watches_dirty: Bools
    links: Rows
    links_dirty: Bools
    slots: Rows
    slots_dirty: Bools
    stale: Bools  # the customer's row in the view is out of date
    stale_dirty: Bools
    guests: Ints
    guests_dirty: Bools
    sweep: Rows
    notices: Rows
    profiles: Rows  # blank; beside each OVERDUE notice, the customer at that time
    noticed: Ints  # one number: how many notices there are
    least_silence_days: float  # infinite with no model, so that nobody is overdue
    worth_keeping: float  # net spend in 365 days, in minor units


@inplace_kernel
def run(
    ledger: Ledger, watchlist: Watchlist, postings: Postings, hashes: Ints, clocks: Ints, results: Bytes, start: int
) -> int:
    """Work from row `start`; a clock beyond the last posting only fires timers.

    Returns the row to go on from, which is before the end if the notices or the ledger's lookup are full.
    """
    sweep = watchlist.sweep[0]
    for row in range(start, len(clocks)):
        clock, is_order = clocks[row], row < len(results)
        if not sweep["started"]:  # from the earliest order, though the clock may be set only later
            first = min(NEVER if clock == NO_TIME else clock, postings.time[row] if is_order else NEVER)
            sweep["next"], sweep["started"] = min(sweep["next"], (first // SLOT_MS + 1) * SLOT_MS), clock != NO_TIME
            sweep["leapt"], sweep["leapt_until"] = LATEST, clock + SPAN  # the first time is a leap from nowhere
        _note_leap(sweep, clock)
        if clock >= sweep["next"] and not _sweep(ledger, watchlist, clock, is_order and postings.history[row]):
            return row
        if not is_order:
            continue
        if _full(watchlist) or lookup_is_full(ledger):
            return row
        if postings.customer[row] == NONE:
            results[row] = GUEST
            if postings.amount[row] and _is_new_guest(watchlist, postings, row, clock):
                take(ledger, postings.time[row], postings.amount[row], np.int64(0), clock)
        else:
            results[row] = result = book(ledger, postings, row, clock)
            if result in (ADDED, CHANGED):
                _watch(watchlist, postings, row, hashes[row] % SLOTS, result == ADDED, clock)
    return len(clocks)


def rewind(sweep: Any, clock: int) -> None:
    sweep["next"] = min(sweep["next"], (clock // SLOT_MS + 1) * SLOT_MS)
    sweep["leapt"] = max(sweep["leapt"] - max(sweep["clock"] - clock, 0), 0)
    sweep["leapt_until"] = min(sweep["leapt_until"], clock + SPAN)
    for name in "clock", "ration_spent_until", "trickle_spent_until", "quiet_until":
        sweep[name] = min(sweep[name], clock)
    for name in "guests_loaded", "guests_loaded_before", "last_live_guest":
        sweep[name] = min(sweep[name], clock)


@subkernel
def _note_leap(sweep: Any, clock: int) -> None:
    if sweep["clock"] != NO_TIME and clock - sweep["clock"] > LEAP_MS:
        sweep["leapt"], sweep["leapt_until"] = sweep["leapt"] + clock - sweep["clock"], clock + SPAN
    elif clock >= sweep["leapt_until"]:
        sweep["leapt"] = 0
    sweep["clock"] = clock


@subkernel
def _is_new_guest(watchlist: Watchlist, postings: Postings, row: int, clock: int) -> bool:
    sweep, time, identity = watchlist.sweep[0], postings.time[row], postings.identity[row]
    if postings.history[row]:
        reached = min(time, max(clock + DAY, sweep["quiet_until"]))  # a stray year must not close the span
        sweep["guests_loaded"] = max(sweep["guests_loaded"], reached)
        return bool(sweep["guests_loaded_before"] < time < sweep["first_live_guest"])
    if time <= max(sweep["guests_loaded"], sweep["last_live_guest"] - FRESH_MS):
        return False
    if identity:
        repeats = 0
        for at in range(GUEST_ORDERS):
            repeats += watchlist.guests[at] == identity
        if repeats:
            return False
        at = sweep["guests_seen"] % GUEST_ORDERS
        watchlist.guests[at], watchlist.guests_dirty[at] = identity, True
        sweep["guests_seen"] += 1
    sweep["first_live_guest"] = min(sweep["first_live_guest"], time)
    return True


@subkernel
def _watch(watchlist: Watchlist, postings: Postings, row: int, slot: int, is_new: bool, clock: int) -> None:
    """Take note of an order that changed the books."""
    customer, time, amount = postings.customer[row], postings.time[row], postings.amount[row]
    watch, link = watchlist.watches[customer], watchlist.links[customer]
    watchlist.watches_dirty[customer] = watchlist.links_dirty[customer] = True
    _mark_stale(watchlist, customer)
    if not watch["listed"]:
        watch["listed"], link["next"] = True, watchlist.slots[slot]["first"]
        watchlist.slots[slot]["first"], watchlist.slots_dirty[slot] = customer, True
        watchlist.sweep[0]["customers"] += 1
    watch["loaded"] |= postings.history[row]
    watch["fold_at"] = min(watch["fold_at"], time + SPAN)

    if amount > 0 and watch["churn_open"] and time > watch["silent_since"]:
        watch["churn_open"] = False
        _notice(watchlist, np.int64(RETURNED), customer, max(time, watch["overdue_at"]), watch["overdue_at"])
    if is_new and amount != 0 and (clock == NO_TIME or time <= clock + SPAN):
        cause, seen, usual = judge(watch, time, amount)
        if (
            cause != USUAL
            and cause != watch["unusual_cause"]
            and not postings.history[row]
            and time >= clock - FRESH_MS
        ):
            now, what = max(time, clock), MORE_UNUSUAL
            if watch["unusual_cause"] == USUAL:
                watch["unusual_at"], what = now, UNUSUAL
            watch["unusual_cause"] = cause
            notice = _notice(watchlist, what, customer, max(now, watch["unusual_at"]), watch["unusual_at"])
            notice["cause"], notice["row"], notice["seen"], notice["usual"] = cause, row, seen, usual

    due = watch["fold_at"]
    if watch["loaded"] or watch["unusual_cause"] != USUAL or not is_new:
        due = NO_TIME
    elif watch["orders"] > LEAST_GAPS:
        due = min(due, time + int(min(max(watchlist.least_silence_days * DAY, 2 * watch["gap_ms"]), SPAN)))
    # Only a purchase that the clock has reached puts the next visit off.
    link["due"] = _slice(due) if amount > 0 and time <= clock else min(link["due"], _slice(due))


@subkernel
def _mark_stale(watchlist: Watchlist, customer: Any) -> None:
    if not watchlist.stale[customer]:
        watchlist.stale[customer] = watchlist.stale_dirty[customer] = True


@subkernel
def _slice(time: int) -> int:
    return min(max(time // SLOT_MS, 0), NOT_DUE)


@subkernel
def _sweep(ledger: Ledger, watchlist: Watchlist, clock: int, history: bool) -> bool:
    """Visit the slices that are due. False if the notices filled up first."""
    sweep = watchlist.sweep[0]
    sweep["next"] = max(sweep["next"], (clock - 2 * SPAN) // SLOT_MS * SLOT_MS)  # a leap of decades takes no longer
    while sweep["next"] <= clock:
        now, customer = sweep["next"], np.int64(sweep["visiting"])
        number = now // SLOT_MS
        if customer == NONE:
            customer = watchlist.slots[number % SLOTS]["first"]
        while customer != NONE:
            link = watchlist.links[customer]
            if link["due"] <= number:
                if _full(watchlist):
                    sweep["visiting"] = customer
                    return False
                _visit(ledger, watchlist, customer, now, history or now <= sweep["quiet_until"])
            customer = link["next"]
        sweep["next"], sweep["visiting"] = now + SLOT_MS, NONE
    return True


@subkernel
def _visit(ledger: Ledger, watchlist: Watchlist, customer: Any, now: int, quiet: bool) -> None:
    watch = watchlist.watches[customer]
    watchlist.watches_dirty[customer] = watchlist.links_dirty[customer] = True
    # While a load is under way nothing is folded, or the rest of an old day's orders would be refused.
    leapt = watchlist.sweep[0]["leapt"]
    if watch["fold_at"] + leapt < now and not watch["loaded"]:
        watch["fold_at"] = min(fold(ledger, customer, now - leapt - SPAN) + SPAN, NEVER)
    due = min(watch["fold_at"] + leapt, max(watch["fold_at"], watchlist.sweep[0]["leapt_until"]))
    if watch["unusual_cause"] != USUAL:
        if now >= watch["unusual_at"] + DAY:
            _notice(watchlist, np.int64(SETTLED), customer, now, watch["unusual_at"])["cause"] = watch["unusual_cause"]
            watch["unusual_cause"] = USUAL
        else:
            due = now
    if watch["orders"] > LEAST_GAPS:
        due = min(due, _check_silence(ledger, watchlist, customer, now, quiet or watch["loaded"]))
    watchlist.links[customer]["due"], watch["loaded"] = _slice(due), False


@subkernel
def _check_silence(ledger: Ledger, watchlist: Watchlist, customer: Any, now: int, quiet: bool) -> Any:
    """Open or close the customer's churn alert. Returns when to look again."""
    watch, sweep, item = watchlist.watches[customer], watchlist.sweep[0], watchlist.noticed[0]
    profile = watchlist.profiles[item]
    watchlist.profiles[item] = watchlist.profiles[len(watchlist.profiles) - 1]
    profile["as_of"] = now
    describe(ledger, customer, watchlist.profiles, item)
    last = profile["last_purchase"]
    # An order ahead of the clock does not count yet, but it will change the answer.
    newest = ledger.accounts[customer]["newest"]
    again = now if newest != NONE and ledger.entries[newest]["time"] >= now else NEVER

    if watch["churn_open"]:
        returned = last > watch["silent_since"]  # with a purchase that was booked ahead of the clock
        if returned or now >= last + SPAN:
            watch["churn_open"], when = False, max(last, watch["overdue_at"]) if returned else now
            _notice(watchlist, RETURNED if returned else GONE, customer, when, watch["overdue_at"])
            return now
        return min(again, last + SPAN)

    patience = patience_days(profile, watchlist.least_silence_days)
    if watch["silent_since"] == last or patience * DAY > SPAN:
        return again
    if now < last + patience * DAY:
        return min(again, last + int(patience * DAY))
    if profile["recent_spend"][2] < watchlist.worth_keeping:
        return again
    short_by = int(patience * DAY - (now - last) * shop_pace(ledger, last, now))
    if short_by > 0 and now < last + SILENT_PATIENCE * patience * DAY:
        return min(again, now + short_by, last + int(SILENT_PATIENCE * patience * DAY))
    if not quiet:
        if not _take_ration(sweep, now, short_by > 0):
            return min(again, now + max(short_by, 0))
        watch["churn_open"], watch["overdue_at"] = True, now
        _notice(watchlist, np.int64(OVERDUE), customer, now, now)["usual"] = patience
    watch["silent_since"] = last
    return min(again, last + SPAN)


@subkernel
def _take_ration(sweep: Any, now: int, shop_is_silent: bool) -> bool:
    customers = 2.0 ** int(math.log2(sweep["customers"]))  # in steps, so that one more customer moves nobody's alert
    if shop_is_silent:
        if now < sweep["trickle_spent_until"]:
            return False
        wait = min(int(DAY / SILENT_DAILY_SHARE / customers), SILENT_LONGEST_WAIT_MS)
        sweep["trickle_spent_until"] = now + wait
        return True
    wait = min(int(DAY / DAILY_SHARE / customers), LONGEST_WAIT_MS)
    if now + max(DAY, ALERTS_AT_ONCE * wait) <= sweep["ration_spent_until"]:
        return False
    sweep["ration_spent_until"] = max(sweep["ration_spent_until"], now) + wait
    return True


@subkernel
def _full(watchlist: Watchlist) -> bool:
    return bool(watchlist.noticed[0] + MOST_NOTICES_A_STEP >= len(watchlist.notices))


@subkernel
def _notice(watchlist: Watchlist, what: Any, customer: int, time: int, started: int) -> Any:
    notice = watchlist.notices[watchlist.noticed[0]]
    notice["what"], notice["customer"], notice["time"], notice["started"] = what, customer, time, started
    watchlist.noticed[0] += 1
    return notice
