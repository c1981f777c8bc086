"""Runs a saved timeline through its target's detector again."""

import pkgutil
from pathlib import Path

from pydantic import ValidationError

from stallscope.harness.watchdog import timeline
from stallscope.harness.watchdog.detector import Checkpoint
from stallscope.harness.watchdog.samples import DetectorConfig, TimeoutPolicy
from stallscope.reports.schema.report import Diagnosis
from stallscope.scenarios.errors import InputError

_DETECTORS = {
    "engine": "engine.detector:EngineDetector",
    "server": "server.detector:ServerDetector",
    "command": "command.detector:CommandDetector",
}
# A thinned timeline of version 0.1.0 has more samples than this, and no checkpoint.
_MIN_THINNED_SAMPLES = 4500


def replay_timeline(path: Path) -> Diagnosis | None:
    """The last diagnosis, or None for a timeline that was thinned without a checkpoint."""
    lines, index = path.read_bytes().splitlines() or [b""], 0
    try:
        header = DetectorConfig.from_saved(lines[0])
        if header.target not in _DETECTORS:
            raise InputError(f"{path}: unknown target {header.target[:40]!r}; upgrade stallscope")
        detector_type = pkgutil.resolve_name(f"{__package__}.{_DETECTORS[header.target]}")
        detector = detector_type(detector_type.config_type.from_saved(lines[0]))
        if "timeouts" not in header.model_fields_set:
            # Version 0.1.0 had no suspicions: a missed prediction was a hang.
            detector.config.timeouts = TimeoutPolicy(is_short=True)
            if len(lines) > _MIN_THINNED_SAMPLES:
                return None
        prefix = timeline.CHECKPOINT_PREFIX.encode()
        if index := next((n for n, line in enumerate(lines) if line.startswith(prefix)), 0):
            checkpoint = Checkpoint.model_validate_json(lines[index][len(prefix) : -1])
            detector.restore_checkpoint(checkpoint)
        diagnosis = Diagnosis(verdict="inconclusive", summary="The timeline ends before a verdict.")
        for line in lines[index + 1 :]:
            index += 1
            decision = detector.process_sample(detector_type.sample_type.from_saved(line))
            diagnosis = decision if isinstance(decision, Diagnosis) else diagnosis
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise InputError(f"{path} is damaged: line {index + 1}: {problem}") from None
    return diagnosis
