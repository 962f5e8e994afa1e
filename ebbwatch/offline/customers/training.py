"""`customers train`: from orders to a model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files import ReadOptions, Source
from ebbwatch.events.times import Moment, to_datetime
from ebbwatch.models.customers.inputs import Features
from ebbwatch.models.customers.learners import BTYD, CANDIDATES, LINEAR
from ebbwatch.models.customers.scorer import SOON, Parameters, Scorer, interval_position
from ebbwatch.models.customers.segments import rfm_cuts, rfm_values
from ebbwatch.models.folder import Manifest, Model, check_destination, in_section
from ebbwatch.models.site import Site, chosen
from ebbwatch.offline.customers import summaries
from ebbwatch.offline.customers.comparison import compare
from ebbwatch.offline.customers.fitting import fit_learners, fit_soon, untrained
from ebbwatch.offline.customers.history import History
from ebbwatch.offline.customers.season_fit import fit_baseline
from ebbwatch.offline.customers.snapshots import Horizons, Snapshots, training_rows
from ebbwatch.streams.orders.order_log import OrderLog

log = logging.getLogger(__name__)

ROWS, QUICK_ROWS = 150_000, 20_000
USUAL_HORIZONS = Horizons()
SUMMARY_CUSTOMERS = 100_000
LISTED_SHARE = 0.2
TOO_LITTLE = "at least 200 customers, repeat purchases among them, and about three churn horizons of history"


def train(
    orders: Source,
    model: str | Path | None = None,
    *,
    until: Moment | None = None,
    churn_days: int = 30,
    clv_days: int = 90,
    discount_rate: float = 0.0,
    algorithm: str = "auto",
    quick: bool = False,
    timezone: str | None = None,
    currency: str | None = None,
    rates: dict[str, float] | None = None,
    options: ReadOptions | None = None,
) -> Model:
    """Fit a model on the orders before `until`, and save it in the folder `model` if one is given.

    `algorithm` is "auto" or one of CANDIDATES. `quick` fits small linear models only, and compares nothing.
    """
    horizons = check_choices(churn_days, clv_days, discount_rate, algorithm)
    if model is not None:
        check_destination(model)
    site = Site(**chosen(timezone=timezone, currency=currency, rates=rates))
    history = History(OrderLog.read(orders, site, options).before(until))
    fitted = fit(history, horizons, discount_rate, algorithm, quick)
    if model is not None:
        fitted.save(model)
    return fitted


def check_choices(churn_days: int, clv_days: int, discount_rate: float, algorithm: str) -> Horizons:
    if algorithm not in ("auto", *CANDIDATES):
        raise EbbwatchError(f"There is no algorithm called {algorithm!r}. Choose auto, {', '.join(CANDIDATES)}.")
    if not (1 <= churn_days <= 365 and 1 <= clv_days <= 3650):
        raise EbbwatchError("Give --churn-days from 1 to 365, and --clv-days from 1 to 3650.")
    if not 0 <= discount_rate <= 1:
        raise EbbwatchError("Give --discount-rate as a yearly fraction from 0 to 1, such as 0.1 for 10%.")
    return Horizons(churn_days, clv_days)


def fit(
    history: History,
    horizons: Horizons = USUAL_HORIZONS,
    discount_rate: float = 0.0,
    algorithm: str = "auto",
    quick: bool = False,
) -> Model:
    end_ms = history.traded_until
    buyers = history.buyers(end_ms)
    if not len(buyers):
        raise EbbwatchError("No order is a purchase by a known customer. Check the customer and amount columns.")
    btyd, season, notes = fit_baseline(history, end_ms)
    rows = training_rows(history, end_ms, horizons, (btyd, season), QUICK_ROWS if quick else ROWS)
    if rows is None and algorithm not in ("auto", BTYD):
        raise EbbwatchError(f"The {algorithm} model needs {TOO_LITTLE}. Leave --algorithm out, or choose btyd.")

    metrics: dict[str, Any] = {"events": history.counts, "customers": len(buyers), "seasonal": not season.is_flat}
    churn_model = clv_model = algorithm if algorithm != "auto" else LINEAR if rows and quick else BTYD
    if rows and not quick:
        candidates = CANDIDATES if algorithm == "auto" else (algorithm, BTYD)
        if comparison := compare(history, horizons, candidates, not season.is_flat):
            metrics["validation"] = comparison.report
            if algorithm == "auto":
                churn_model, clv_model = comparison.churn_model, comparison.clv_model
    if algorithm == "auto" and churn_model == BTYD and "validation" not in metrics:
        notes.append(f"Learned models need {TOO_LITTLE}, so the buy-till-you-die model (btyd) stands in.")

    learners = fit_learners(rows, {churn_model, clv_model}) if rows else untrained()
    if rows and not quick and (soon := fit_soon(rows, learners)):
        learners = replace(learners, predictors={**learners.predictors, SOON: soon})
    parameters = Parameters(
        horizons.churn_days,
        horizons.clv_days,
        discount_rate,
        btyd,
        churn_model,
        clv_model,
        list(learners.predictors),
        learners.spend_trust,
    )
    scorer = Scorer(parameters, history.money, season, learners, {})
    sample = history.profiles(buyers[:: -(-len(buyers) // SUMMARY_CUSTOMERS)].copy(), end_ms)
    parameters, arrays = _summarise(scorer, *scorer.features(sample, history.money), rows)
    for name, predictor in learners.predictors.items():
        arrays |= in_section(name, predictor.arrays)
    for note in notes:
        log.info(note)
    manifest = Manifest(
        stream="orders",
        algorithm=churn_model if churn_model == clv_model else f"{churn_model} for churn, {clv_model} for CLV",
        features=learners.features,
        thresholds={"worth_keeping": parameters.worth_keeping, "worth_listing": parameters.worth_listing},
        metrics=msgspec.to_builtins(metrics | {"notes": notes}),
        span=(to_datetime(history.start_ms), to_datetime(end_ms)),
        site=history.site,
        parameters=msgspec.to_builtins(parameters),
    )
    return Model(manifest, arrays | {"scaling": learners.scaling, "season": season.weekly})


def _summarise(scorer: Scorer, now: Features, inputs: Any, rows: Snapshots | None) -> tuple[Parameters, dict[str, Any]]:
    """What depends on how today's customers score."""
    unit, churn = scorer.money.unit, scorer.churn(now, inputs)
    values = rfm_values(now.profiles, unit)
    arrays = summaries.clusters(values) | {
        "rfm_cuts": rfm_cuts(values),
        "reason_weights": summaries.reason_weights(now.profiles, unit, churn),
        "interval": _interval(scorer, rows),
    }
    yearly = now.profiles["recent_spend"][:, 2] / unit
    at_risk = churn * scorer.spend(now, inputs)
    parameters = msgspec.structs.replace(
        scorer.parameters,
        usual_churn=min(0.5, float(np.median(churn))),
        worth_keeping=float(np.median(yearly[yearly > 0])) if (yearly > 0).any() else 0.0,
        worth_listing=float(np.quantile(at_risk, 1 - LISTED_SHARE)) if len(at_risk) > 1_000 else 0.0,
    )
    return parameters, arrays


def _interval(scorer: Scorer, rows: Snapshots | None) -> Any:
    if rows is None or (whole := rows.spend_days == rows.horizons.clv_days).sum() < 2_000:
        return summaries.simulated_interval_table()
    spend = scorer.spend(rows.features, scorer.learners.inputs(rows.features))
    columns = interval_position(spend, rows.features), spend, rows.spend, rows.weights
    return summaries.interval_table(*(column[whole] for column in columns))
