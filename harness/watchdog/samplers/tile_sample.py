"""A beacon's reading. It is apart from the reader, so that a replay does not import numpy."""

from stallscope.reports.schema.evidence import Tile
from stallscope.reports.schema.record import Label, Record


class TileSample(Record):
    launch: int
    kernel: Label
    layer: int | None
    programs: int
    done: int
    open: int
    digest: int
    """Changes when any open program advances."""
    first_open: Tile | None = None
