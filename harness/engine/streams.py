"""The token streams of a case. The engine generates and checks attention per stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stallscope.scenarios.cases import Case
from stallscope.scenarios.traces import TokenSegment


@dataclass(frozen=True)
class TokenStream:
    """Streams with equal `segments` have equal attention output, whichever mode computes it."""

    segments: tuple[TokenSegment, ...]
    """The prefix that it inherits from other streams, then its own positions."""
    request_index: int = field(compare=False)
    """The first request that reaches the end of the stream."""
    first_query: int = field(compare=False)
    """Positions below it are written to the cache, but their attention is not computed."""

    @property
    def index(self) -> int:
        return self.segments[-1].stream

    @property
    def positions(self) -> range:
        return range(self.segments[-1].start, self.segments[-1].stop)


def list_streams(
    case: Case, request_segments: Sequence[tuple[TokenSegment, ...]]
) -> list[TokenStream]:
    """The streams in index order. `request_segments` is from `resolve_token_segments`."""
    streams: dict[int, TokenStream] = {}
    neighbour_count, first_query = len(case.engine.neighbours), case.first_query
    for request_index, segments in enumerate(request_segments):
        last = segments[-1]
        if last.stream not in streams or last.stop > streams[last.stream].positions.stop:
            is_neighbour = request_index < neighbour_count
            streams[last.stream] = TokenStream(
                segments, request_index, 0 if is_neighbour else first_query
            )
    return list(streams.values())
