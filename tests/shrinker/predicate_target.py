"""A target whose results are a function of the case, for tests of the search algorithms."""

from threading import Event

from stallscope.harness.shrinker.cases import FailingCase, shrink_case
from stallscope.harness.shrinker.trials import TrialLimits
from stallscope.harness.targets.base import Target, TargetCapabilities, TargetLimits
from stallscope.reports.environment import describe_environment
from stallscope.reports.schema.report import CaseIdentity, CaseResult
from stallscope.reports.store.case_directory import build_case_report
from stallscope.reports.store.run_directory import RunDirectory

PASS = CaseResult(verdict="pass", summary="Passed.")
HANG = CaseResult(verdict="hang", cause="admission_stall", summary="Never admitted.")


class PredicateTarget(Target):
    """`get_result(case, context)` returns a result, or a boolean that means `HANG` or `PASS`."""

    def __init__(self, get_result, *, predicted_tokens=None, limits=None, can_restart=False):
        self.environment = describe_environment("server", None, "a test target")
        self.capabilities = TargetCapabilities(keeps_state=True, can_restart=can_restart)
        self.get_result, self.predicted_tokens = get_result, predicted_tokens
        self.limits = limits or TargetLimits()
        self.cases_since_restart, self.restart_flags = [], []
        self.kv_usage = None

    def run_case(self, case, context):
        self.cases_since_restart.append(case)
        result = self.get_result(case, context)
        return (result if isinstance(result, CaseResult) else HANG if result else PASS).model_copy()

    def read_limits(self, settings):
        return self.limits

    def read_idle_kv_usage(self):
        return self.kv_usage

    def predict_boundary(self):
        return self.predicted_tokens

    def restart(self, context, extra_flags=""):
        self.cases_since_restart = []
        self.restart_flags.append(extra_flags)

    def list_flag_variations(self):
        return ["--eager", "--no-cache"]

    def build_reproducer(self, case, failure):
        return f"# {[request.tokens for request in case.build_trace()]}\n"

    def close(self):
        pass


def run_shrinker(tmp_path, target, case, failure=HANG, *, spans=(), vary=(), cancellation=None):
    report = build_case_report(CaseIdentity(id="case", scenario="test", rerun=""), failure)
    limits = TrialLimits(600, None, cancellation or Event())
    failing = FailingCase(case, report, spans)
    shrink_case(target, failing, RunDirectory(tmp_path), limits, lambda text: None, vary)
    return report.minimal
