"""Reads a YAML file within stated limits."""

from pathlib import Path
from typing import Any

import yaml

from stallscope.scenarios.errors import InputError
from stallscope.scenarios.files import read_bytes
from stallscope.scenarios.lengths import THOUSANDS_SEPARATOR, describe_ambiguous_comma

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 25_000


class _Loader(yaml.SafeLoader):
    """Rejects input that YAML would silently misread, or that would exhaust memory."""

    depth = 0

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.node_sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self._make_error(f"nested more than {MAX_DEPTH} deep")
        event = self.peek_event()  # type: ignore[no-untyped-call, unused-ignore]
        if getattr(event, "tag", None):
            raise self._make_error("tags such as !!str are not supported")
        node = super().compose_node(parent, index)
        self.depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            size = 1 + sum(self.node_sizes[id(child)] for child in self._get_children(node))
            if max(size, len(self.node_sizes)) > MAX_VALUES:
                raise self._make_error(f"more than {MAX_VALUES:,} values once aliases are expanded")
            self.node_sizes[id(node)] = size
        elif id(node) not in self.node_sizes:
            raise self._make_error("an alias refers to the value that contains it")
        return node

    def _get_children(self, node: yaml.Node | None) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise self._make_error("a key must be plain text", key)
                if key.value in seen:
                    raise self._make_error(f"{key.value[:40]!r} is given twice", key)
                seen.add(key.value)
            return [value for _, value in node.value]
        if isinstance(node, yaml.SequenceNode):
            for left, right in zip(node.value, node.value[1:], strict=False):
                self._reject_thousands_separator(left, right)
            return list(node.value)
        return []

    def _reject_thousands_separator(self, left: yaml.Node, right: yaml.Node) -> None:
        are_adjacent = left.end_mark.index + 1 == right.start_mark.index
        if (
            are_adjacent
            and isinstance(left, yaml.ScalarNode)
            and isinstance(right, yaml.ScalarNode)
        ):
            text = f"{left.value},{right.value}"
            if THOUSANDS_SEPARATOR.search(text):
                raise self._make_error(describe_ambiguous_comma(text), left)

    def _make_error(self, problem: str, node: yaml.Node | None = None) -> yaml.YAMLError:
        mark = node.start_mark if node else self.get_mark()
        return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


# YAML 1.1 reads 0100 as 64, 1:30 as 90 and `no` as false, even in a name. So values stay text, and
# the schema reads each as its own type.
for _kind in ("int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_bytes(path, MAX_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}:{line} {problem}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text ({error.reason})") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
