"""Reads the probe of a vLLM or SGLang engine that runs inside a watched program."""

from stallscope.harness.process.tree import ProcessTree
from stallscope.harness.targets.command.samples import CommandSample
from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader
from stallscope.harness.watchdog.samplers.probe.samples import ProbeSample
from stallscope.reports.schema.evidence import Evidence
from stallscope.reports.schema.report import Diagnosis, Location


class EngineProbe:
    def __init__(self, tree: ProcessTree) -> None:
        self._reader = ProbeReader(lambda: [member.pid for member in tree.get_members()])
        self._latest: ProbeSample | None = None
        self._progress_count = 0

    def add_readings(self, sample: CommandSample) -> None:
        previous, self._latest = self._latest, self._reader.read_sample()
        if probe := self._latest:
            if previous and probe.progress_counters != previous.progress_counters:
                self._progress_count += 1
            sample.engine_stall = _diagnose_scheduler(probe)
        sample.engine_progress = self._progress_count

    def add_evidence(self, evidence: Evidence) -> None:
        if not (probe := self._latest):
            return
        facts = {"engine requests": f"{probe.running_count} running, {probe.waiting_count} waiting"}
        if phase := findings.find_explaining_phase(probe):
            facts["engine phase"] = findings.describe_phase(phase)
        if stall := findings.find_stream_stall(probe):
            facts["engine position"] = " ".join([f"In {stall.location}.", *stall.evidence])
        evidence.facts |= facts

    def close(self) -> None:
        self._reader.close()


def _diagnose_scheduler(probe: ProbeSample) -> Diagnosis | None:
    if not (stall := findings.find_scheduler_stall(probe)):
        return None
    return Diagnosis(
        verdict="hang",
        cause="admission_stall" if stall.kind == "admission" else "zero_token_step",
        summary=f"Its LLM engine is stuck in {stall.location}.",
        location=Location(summary=stall.location),
        why=stall.evidence,
        not_slow=["The scheduler iterates, and schedules no token."],
    )
