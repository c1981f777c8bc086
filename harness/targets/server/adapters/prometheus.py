"""Reads selected series from a Prometheus text exposition."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

START_TIME = "process_start_time_seconds"


class MetricSet:
    """Parses only the series called `names`, since an exposition may have thousands of lines."""

    def __init__(self, text: str, *names: str) -> None:
        pattern = rf"\n((?:{'|'.join(map(re.escape, names))})[{{ ].*)"
        families = text_string_to_metric_families("\n".join(re.findall(pattern, f"\n{text}")))
        self._samples = [
            sample
            for family in families
            for sample in family.samples
            if math.isfinite(sample.value)
        ]

    def select_samples(self, name: str, **labels: str) -> list[Sample]:
        """An absent label equals the empty string, as in Prometheus."""
        return [
            sample
            for sample in self._samples
            if sample.name == name
            and all(sample.labels.get(key, "") == value for key, value in labels.items())
        ]

    def get_total(self, name: str, **labels: str) -> float | None:
        samples = self.select_samples(name, **labels)
        return sum(sample.value for sample in samples) if samples else None

    def require_total(self, name: str) -> float:
        if (total := self.get_total(name)) is None:
            raise KeyError(name)
        return total
