"""The body of a bug report, in the order of vLLM's template."""

import re
import shlex
from dataclasses import dataclass

from stallscope.reports.renderers import markdown, views
from stallscope.reports.schema.report import CaseReport, Environment
from stallscope.scenarios.schema import MODES

# The sum is below GitHub's 65,536 characters. A long section cannot displace another.
_EVIDENCE_BYTES = 22_000
_SECTION_BYTES = {"environment": 10_000, "description": 16_000, "reproduction": 16_000}
_DEFAULT_PORTS = {"sglang": 30000, "llama.cpp": 8080, "ollama": 11434}


@dataclass(frozen=True)
class Reproduction:
    """How to reproduce a failure from the unpacked bundle."""

    case: CaseReport
    script: str | None = None
    scenario: str | None = None
    scenario_text: str = ""

    def format_command(self, environment: Environment) -> str:
        if self.script:
            return shlex.join(["python3", self.script, _get_server_url(environment)])
        if not self.scenario:
            return self.case.rerun
        arguments = ["stallscope", "run", self.scenario]
        if environment.target == "server":
            arguments += ["--url", _get_server_url(environment)]
        elif environment.device:
            arguments += ["--device", environment.device]
        check = self.case.check
        if self.case.verdict == "mismatch" and check and check.compared_with in MODES:
            arguments += ["--modes", f"{check.compared_with},{self.case.mode}"]
        return shlex.join(arguments)


def _get_server_url(environment: Environment) -> str:
    """The address at which the server's own command listens on the reader's machine."""
    server = environment.server
    if server and (match := re.search(r"--port[ =](\d+)", server.command or "")):
        return f"http://localhost:{match[1]}"
    return f"http://localhost:{_DEFAULT_PORTS.get(server.name.lower() if server else '', 8000)}"


def render_issue_body(overview: views.Overview, reproductions: list[Reproduction]) -> str:
    """The first reproduction is the subject; any others are listed."""
    subject = reproductions[0].case if reproductions else None
    values = vars(overview) | {"reproductions": reproductions, "case": subject}
    sections = [
        markdown.truncate_page(markdown.render_template(f"issue_{section}", **values), max_bytes)
        for section, max_bytes in _SECTION_BYTES.items()
    ]
    if subject and subject.evidence:
        page = markdown.render_template("evidence", case=subject, evidence=subject.evidence)
        page = markdown.truncate_page(page, _EVIDENCE_BYTES)
        sections.append(f"<details><summary>Evidence</summary>\n\n{page}\n</details>\n")
    return "\n".join(sections)
