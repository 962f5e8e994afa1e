"""Identifiers and leaks are found by what they do."""

import numpy as np
import polars as pl
import pytest

from ebbwatch.errors import EbbwatchError
from ebbwatch.offline.ranking import auc
from ebbwatch.offline.tables.columns import fit_encoder
from ebbwatch.offline.tables.compare import compare_table
from ebbwatch.offline.tables.labelled import read_labelled
from ebbwatch.offline.tables.screening import screen
from ebbwatch.offline.tables.train import train_table

ROWS = 900


def left_out(frame, target="churned", keep=(), **more):
    return screen(read_labelled(frame, target, **more), keep=keep).left_out


def test_identifiers_go_and_measurements_stay(subscribers):
    random = np.random.default_rng(0)
    frame = subscribers.with_columns(
        a=random.permutation(ROWS),
        b=700_000_000 + random.choice(10**8, ROWS, replace=False),
        c=pl.format("person{}@example.org", pl.int_range(ROWS)),
        constant=1,
        income=random.choice(10**7, ROWS, replace=False),
        weight=random.random(ROWS),
        store_id=random.integers(12, size=ROWS),
        joined=pl.date(2020, 1, 1).add(pl.duration(days=pl.int_range(ROWS))).cast(pl.String),
    )
    screened = screen(read_labelled(frame, "churned"))
    assert set(screened.left_out) == {"id", "a", "b", "c", "constant"}
    kinds = {column.name: column.kind for column in screened.columns}
    assert (kinds["store_id"], kinds["joined"], kinds["income"]) == ("category", "date", "number")


def test_leaks_of_every_form_go_unless_kept(subscribers):
    random, left = np.random.default_rng(0), pl.col("churned") == 1
    frame = subscribers.drop("id").with_columns(
        a=pl.col("churned") + random.random(ROWS) / 2,
        b=pl.when(left).then(pl.lit("closed")).otherwise(pl.col("region")),
        c=pl.when(left).then(pl.col("months") % 3 + 20).otherwise(pl.col("months") % 2 * 50),
        d=pl.when(left & pl.Series(random.random(ROWS) < 0.5)).then(pl.col("monthly_fee")),
        e=left ^ pl.Series(random.random(ROWS) < 0.01),
    )
    assert set(left_out(frame)) == set("abcde")
    assert set(left_out(frame, keep=["b", "d"])) == set("ace")


def test_columns_that_a_tiers_number_follows_from_go(subscribers):
    random = np.random.default_rng(0)
    limit = random.lognormal(8, 0.5, ROWS)
    used = random.uniform(100, 2500, ROWS)
    frame = subscribers.select("plan", limit=limit, used=used, free=limit - used, share=(used / limit).round(3))
    found = left_out(frame, "limit", tiers=[2000, 4000])
    assert "free" in found
    assert len(found.keys() & {"used", "share"}) == 1
    assert "plan" not in found


def test_a_table_of_nothing_but_leaks_says_how_to_go_on(subscribers):
    with pytest.raises(EbbwatchError, match="--keep"):
        left_out(subscribers.select("id", "churned", copy="churned"))


def test_a_rows_own_label_stays_out_of_its_category_rate(subscribers):
    frame = subscribers.select(
        "churned", town=pl.Series(np.random.default_rng(0).integers(300, size=ROWS)).cast(str) + "x"
    )
    data = read_labelled(frame, "churned")
    features = fit_encoder(data, screen(data).columns, {}, 0)[1]
    assert auc(data.labels == 1, features[:, -1]) == pytest.approx(0.5, abs=0.08)


def test_copies_of_a_row_share_a_fold(subscribers):
    for train, test in read_labelled(pl.concat([subscribers] * 2), "churned").folds(5, 0):
        assert not set(train % ROWS) & set(test % ROWS)


def test_copies_under_different_ids_share_a_fold(subscribers):
    copied = pl.concat([subscribers] * 2).with_columns(id=pl.int_range(2 * ROWS))
    for train, test in read_labelled(copied, "churned").folds(3, 0):
        assert not set(train % ROWS) & set(test % ROWS)


def snapshots(header="customer_id", customers=150, months=12):
    """Each customer's outcome is chance, so only a model that has met them can tell it."""
    random = np.random.default_rng(0)
    customer = np.tile(np.arange(customers), months)
    fixed = {name: random.random(customers)[customer] for name in ("income", "distance")}
    outcome = (random.random(customers) < 0.4)[customer]
    return pl.DataFrame({header: customer, **fixed, "usage": random.random(len(customer)), "churned": outcome})


def splits_an_owner(frame, owner, **more):
    folds = read_labelled(frame, "churned", **more).folds(5, 0)
    return any(set(frame[owner][train]) & set(frame[owner][test]) for train, test in folds)


def test_a_customers_other_rows_do_not_flatter_the_figures():
    how = {"folds": 3, "drop": ["customer_id"]}
    trained = train_table(snapshots(), "churned", algorithm="random-tree", **how)
    compared = compare_table(snapshots(), "churned", algorithms=["random-tree"], resamplers=["none"], **how)
    assert trained.manifest.metrics["auc"] < 0.62
    assert compared.results[0].metrics.auc < 0.62


@pytest.mark.parametrize("header", ["customer_id", "id", "CLIENTNUM", "Email", "loan_id"])
def test_an_owners_rows_share_a_fold_and_the_id_is_not_learned(header):
    frame = snapshots(header).with_columns(pl.format("c{}", header).alias(header))
    assert not splits_an_owner(frame, header)
    assert left_out(frame) == {header: "it identifies rows"}
    assert splits_an_owner(frame, header, keep=[header])


def test_a_store_is_no_owner():
    frame = snapshots("store_id", customers=20, months=60)
    assert read_labelled(frame, "churned").owners == []


def test_customers_who_leave_in_their_last_month_are_dealt_evenly():
    frame = snapshots().with_columns(churned=(pl.col("customer_id") < 4) & (pl.int_range(pl.len()) >= 1500))
    data = read_labelled(frame, "churned")
    assert not splits_an_owner(frame, "customer_id")
    assert [data.labels[test].sum() for _, test in data.folds(5, 0)] == [2, 2, 2, 2]


@pytest.mark.parametrize("nobody", [None, -1])
def test_rows_of_nobody_are_no_group(nobody):
    frame = snapshots().with_columns(
        customer_id=pl.when(pl.col("customer_id") < 70).then("customer_id").otherwise(nobody)
    )
    assert np.bincount(read_labelled(frame, "churned").groups).max() == 12


def test_an_id_that_links_everyone_gives_way_to_the_customers(caplog):
    frame = snapshots().select(pl.Series("item_id", np.random.default_rng(1).integers(200, size=1800)), pl.all())
    assert not splits_an_owner(frame, "customer_id")
    assert "'item_id' links too many rows" in caplog.text
