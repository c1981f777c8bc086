import pytest

from stallscope.harness import api


@pytest.fixture(autouse=True)
def clear_server_variables(monkeypatch):
    for name in ("STALLSCOPE_API_KEY", "STALLSCOPE_SERVED_MODEL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run_case(tmp_path):
    """Runs against a server's `url`, and returns the first case."""

    def run(server, **options):
        defaults = {"url": server.url, "tokens": 1000, "modes": "single", "out": tmp_path}
        return api.run(**defaults | options).report.cases[0]

    return run
