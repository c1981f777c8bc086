"""Writes the file of `--junitxml` for a pytest process that dies before it can."""

import socket
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

from stallscope.harness.pytest_plugin.protocol import JunitCase, JunitConfig
from stallscope.reports.redaction.text import strip_control_codes
from stallscope.reports.store.atomic import write_atomically


def write_junit(config: JunitConfig, cases: Sequence[JunitCase]) -> None:
    counts = Counter(tag for case in cases for tag, _, _ in case.elements)
    root = ElementTree.Element("testsuites", name="pytest tests")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=config.suite_name,
        errors=str(counts["error"]),
        failures=str(counts["failure"]),
        skipped=str(counts["skipped"]),
        tests=str(len(cases)),
        time=f"{sum(case.seconds for case in cases):.3f}",
        timestamp=datetime.now().astimezone().isoformat(),
        hostname=socket.gethostname(),
    )
    suite.extend(_build_case_element(case, config.class_prefix) for case in cases)
    path = Path(config.path)
    path.parent.mkdir(parents=True, exist_ok=True)
    document = ElementTree.tostring(root, encoding="unicode", xml_declaration=True)
    write_atomically(path, strip_control_codes(document))


def _build_case_element(case: JunitCase, class_prefix: str | None) -> ElementTree.Element:
    """Uses pytest's own naming, so that CI systems match a test across runs."""
    address, bracket, parameters = case.id.partition("[")
    file_name, *scopes = address.split("::")
    *class_names, name = [file_name.removesuffix(".py").replace("/", "."), *scopes]
    element = ElementTree.Element(
        "testcase",
        classname=".".join(filter(None, [class_prefix, *class_names])),
        name=name + bracket + parameters,
        time=f"{case.seconds:.3f}",
    )
    if case.properties:
        properties = ElementTree.SubElement(element, "properties")
        for key, value in case.properties:
            ElementTree.SubElement(properties, "property", name=str(key), value=str(value))
    for tag, message, text in case.elements:
        attributes = {} if message is None else {"message": message}
        ElementTree.SubElement(element, tag, attributes).text = text
    return element
