"""junit.xml, within the Jenkins xUnit schema (junit-10.xsd), of which GitLab reads a subset."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from stallscope.reports.fingerprints import compute_fingerprint
from stallscope.reports.renderers import views
from stallscope.reports.schema.report import CaseReport
from stallscope.reports.schema.verdicts import FINDINGS, UNDECIDED

_COUNTED_TAGS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
# With 10,000 failures, the file stays under GitLab's 30 MB.
_MAX_MESSAGE_LENGTH = 400
_MAX_TEXT_LENGTH = 2000


def render_junit(overview: views.Overview) -> str:
    report = overview.report
    suite = Element("testsuite", name="stallscope", time=f"{report.seconds:.3f}")
    suite.set("timestamp", report.started.strftime("%Y-%m-%dT%H:%M:%S"))
    suite.extend(_build_test_case(case) for case in report.cases)
    if not report.is_complete:
        # Without this error, an interrupted job would appear to pass.
        run_case = SubElement(suite, "testcase", classname="stallscope", name="the whole run")
        message = f"The run is not complete: {report.verdict_summary}."
        SubElement(run_case, "error", type="incomplete", message=message).text = message
    suite.set("tests", str(len(suite)))
    for attribute, tag in _COUNTED_TAGS.items():
        suite.set(attribute, str(sum(1 for _ in suite.iter(tag))))
    totals = {name: suite.attrib[name] for name in ("name", "tests", "failures", "errors", "time")}
    root = Element("testsuites", totals)
    root.append(suite)
    indent(root, " ")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _build_test_case(case: CaseReport) -> Element:
    classname = f"stallscope.{case.scenario}"
    element = Element("testcase", classname=classname, name=case.id, time=f"{case.seconds:.3f}")
    if case.verdict == "pass":
        return element
    if case.verdict not in FINDINGS | UNDECIDED:
        SubElement(
            element, "skipped", message=views.truncate_middle(case.summary, _MAX_MESSAGE_LENGTH)
        )
        return element
    headline = f"{case.label}: {views.truncate_middle(case.summary, _MAX_MESSAGE_LENGTH)}"
    # GitLab shows the text and not the message, so the text starts with it too.
    lines = [
        headline,
        views.describe_certainty(case),
        f"Location: {case.location.summary}" if case.location else "",
        case.minimal.summary if case.minimal else "",
        *case.why[:3],
        f"Fingerprint: {compute_fingerprint(case)}",
        f"Rerun: {case.rerun}",
    ]
    tag = "failure" if case.verdict in FINDINGS else "error"
    outcome = SubElement(element, tag, type=case.cause or case.verdict, message=headline)
    outcome.text = views.truncate_middle("\n".join(filter(None, lines)), _MAX_TEXT_LENGTH)
    return element
