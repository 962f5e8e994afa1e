"""The jobs of `ebbwatch table`."""

from ebbwatch.demo.records import simulate_records as simulate
from ebbwatch.models.tables.scorer import score_records
from ebbwatch.offline.tables.compare import compare_table as compare
from ebbwatch.offline.tables.predict import predict_table as predict
from ebbwatch.offline.tables.report import comparison_report
from ebbwatch.offline.tables.train import train_table as train

__all__ = ["compare", "comparison_report", "predict", "score_records", "simulate", "train"]
