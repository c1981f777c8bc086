"""The base of every hang detector: a pure function of the samples, so that it can be replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from stallscope.harness.watchdog.rank_divergence import apply_rank_divergence
from stallscope.harness.watchdog.samples import DetectorConfig, Sample
from stallscope.harness.watchdog.stall_window import StallWindow
from stallscope.reports.schema.report import Diagnosis, Slowdown


class EvidenceRequest:
    """Asks for the read-only evidence. The next sample then has a `snapshot`."""


class DetectorState(BaseModel):
    """All that a detector remembers besides its window. A subclass adds a target's fields."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    is_suspected: bool = False
    """A suspicion has been reported since the last progress."""
    predicted_seconds: float = 0
    """For the work under suspicion."""
    slowdown: Slowdown | None = None
    """The longest suspected stall that ended in progress."""


class Checkpoint(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    state: str
    began_after: float
    first: str
    recent: list[str]


class HangDetector[ConfigT: DetectorConfig, SampleT: Sample, StateT: DetectorState](ABC):
    config_type: ClassVar[type[DetectorConfig]]
    sample_type: ClassVar[type[Sample]]
    state_type: ClassVar[type[Any]]

    def __init__(self, config: ConfigT) -> None:
        self.config = config
        self.state: StateT = self.state_type()
        self.window: StallWindow[SampleT] | None = None

    def process_sample(self, sample: SampleT) -> Diagnosis | EvidenceRequest | None:
        """None until the samples so far decide. A `provisional` diagnosis is not the last."""
        window = self._advance_window(sample)
        decision = self.diagnose(window)
        if not isinstance(decision, Diagnosis):
            return decision
        if decision.verdict == "pass":
            self._record_slowdown(window, sample)
            if slowdown := self.state.slowdown:
                decision.slowdown = slowdown
                decision.summary += f" It was slow: {slowdown.description}."
        if sample.snapshot:
            apply_rank_divergence(decision, sample.snapshot.ranks)
        return decision

    @abstractmethod
    def has_progressed(self, before: SampleT, after: SampleT) -> bool:
        """Whether work was finished between two consecutive samples. It changes no state."""

    @abstractmethod
    def update_state(self, window: StallWindow[SampleT], sample: SampleT, progressed: bool) -> None:
        """Called before `sample` enters or replaces `window`."""

    @abstractmethod
    def diagnose(self, window: StallWindow[SampleT]) -> Diagnosis | EvidenceRequest | None: ...

    def check_timeout(
        self,
        window: StallWindow[SampleT],
        suspicion_seconds: float,
        predicted_seconds: float,
        describe_hang: Callable[[], Diagnosis],
    ) -> Diagnosis | None:
        """The rule for a stall with no positive evidence.

        Returns a provisional diagnosis once, at `suspicion_seconds`, and a hang at the timeout.
        """
        timeout = self.config.timeouts.get_timeout(suspicion_seconds, predicted_seconds)
        is_due = window.seconds >= suspicion_seconds and not self.state.is_suspected
        if window.seconds < timeout and not is_due:
            return None
        hang = describe_hang()
        if window.seconds >= timeout:
            hang.by_timeout = True
            hang.not_slow = [
                f"This verdict rests on a timeout of {timeout:.3g} s, so very slow work is not "
                f"ruled out. The predicted time was {predicted_seconds:.3g} s.",
                *hang.not_slow,
            ]
            return hang
        self.state.is_suspected, self.state.predicted_seconds = True, predicted_seconds
        return Diagnosis(
            verdict="inconclusive",
            provisional=True,
            summary=f"No progress in {window.seconds:.1f} s, against a prediction of "
            f"{predicted_seconds:.2g} s. It may be slow or stuck; the timeout is {timeout:.0f} s.",
            location=hang.location,
            why=hang.why,
        )

    def create_checkpoint(self) -> Checkpoint | None:
        if not (window := self.window):
            return None
        return Checkpoint(
            state=self.state.model_dump_json(),
            began_after=window.began_after,
            first=window.first.model_dump_json(exclude_defaults=True),
            recent=[sample.model_dump_json(exclude_defaults=True) for sample in window.recent],
        )

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.state = self.state_type.model_validate_json(checkpoint.state)
        samples: list[Any] = [
            self.sample_type.from_saved(line) for line in (checkpoint.first, *checkpoint.recent)
        ]
        self.window = StallWindow(samples[0], checkpoint.began_after, samples[1:])

    def _advance_window(self, sample: SampleT) -> StallWindow[SampleT]:
        if (window := self.window) is None:
            self.window = StallWindow(sample, 0)
            return self.window
        progressed = self.has_progressed(window.last, sample)
        self.update_state(window, sample, progressed)
        if not progressed:
            window.recent.append(sample)
            return window
        self._record_slowdown(window, sample)
        self.window = StallWindow(sample, window.last.seconds)
        return self.window

    def _record_slowdown(self, window: StallWindow[SampleT], sample: SampleT) -> None:
        state, seconds = self.state, sample.runnable - window.first.runnable
        if state.is_suspected and (not state.slowdown or seconds > state.slowdown.seconds):
            state.slowdown = Slowdown(seconds=seconds, predicted_seconds=state.predicted_seconds)
        state.is_suspected = False
