"""Predicts failures from a model's geometry and a deployment's settings, without running it."""

from stallscope.harness.check.admission import AdmissionPrediction, predict_admission
from stallscope.harness.check.boundary import BoundaryLimit, find_limits_at
from stallscope.harness.check.predict import check_model
from stallscope.harness.check.results import CheckReport, CheckResult
from stallscope.harness.check.server_settings import ServerSettings

__all__ = [
    "AdmissionPrediction",
    "BoundaryLimit",
    "CheckReport",
    "CheckResult",
    "ServerSettings",
    "check_model",
    "find_limits_at",
    "predict_admission",
]
