import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stallscope.scenarios.cases import Case, expand_scenario
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.files import MAX_CONFIG_BYTES
from stallscope.scenarios.loader import load_scenario
from stallscope.scenarios.models.source import load_model

CONFIG = json.dumps({"model_type": "llama", "num_hidden_layers": 3, "rope_scaling": {"type": "x"}})
PARAMS = {"dim": 4096, "n_layers": 4, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
HUB_FILES = {
    "/acme/plain/resolve/main/config.json": CONFIG,
    "/acme/native/resolve/main/params.json": json.dumps(PARAMS),
    "/acme/embedder/resolve/main/config.json": CONFIG,
    "/acme/embedder/resolve/main/sentence_bert_config.json": '{"max_seq_length": 256}',
}


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    """A model directory under the working directory, in a process that has no network access."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    model_directory = tmp_path / "models" / "My Model"
    model_directory.mkdir(parents=True)
    (model_directory / "config.json").write_text(CONFIG)
    return model_directory


@pytest.mark.parametrize("reference", ["models/My Model", "models/My Model/config.json"])
def test_a_directory_or_its_config(reference):
    model = load_model(reference)
    assert (model.name, model.layer_count, model.max_seq_length) == ("My-Model", 3, None)


@pytest.mark.parametrize("extra", [{}, {"do_lower_case": False}])
def test_the_sentence_config_is_read_with_or_without_do_lower_case(model_directory, extra):
    (model_directory / "sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": 384, **extra})
    )
    assert load_model(str(model_directory)).max_seq_length == 384


def test_a_path_is_relative_to_the_scenario_but_an_option_to_the_working_directory(model_directory):
    (model_directory.parent / "s.yaml").write_text("tokens: 1\nmodel: My Model")
    assert load_scenario("models/s.yaml").on_cpu.model.layer_count == 3
    assert (
        load_scenario("models/s.yaml", {"model": "models/My Model"}).on_cpu.model.layer_count == 3
    )
    with pytest.raises(InputError, match="unknown model 'My Model'"):
        load_scenario("models/s.yaml", {"model": "My Model"})


def test_a_directory_with_only_params_json(model_directory):
    (model_directory / "config.json").unlink()
    params = PARAMS | {"sliding_window": [None, 32_768], "max_seq_len": 131_072}
    (model_directory / "params.json").write_text(json.dumps(params))
    model = load_model(model_directory)
    assert (model.name, model.position_limit) == ("My-Model", 131_072)
    assert (model.pattern, model.sliding.window) == (("full", "sliding"), 32_768)
    assert (model.full.heads, model.full.kv_heads) == (32, 8)


def test_a_saved_case_needs_no_file(model_directory):
    case = expand_scenario(load_scenario("default", {"model": str(model_directory)}).on_gpu)[0]
    saved = case.model_dump_json()
    shutil.rmtree(model_directory)
    assert Case.model_validate(json.loads(saved)) == case
    assert case.model.notes


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("gemma-4-31", "did you mean 'gemma-4-31b'"),
        ("", "unknown model ''"),
        ("config.json", "no such file"),
        ("configs/gemma.json", "no such file"),
        ("./gemma", "no such file"),
        ("~/no-such-model", "no such file"),
        ("a/b/c", "no such file"),
        ("models/mistyped", "not tried as a hub id, since models exists"),
        ("models", "models/config.json: No such file"),
    ],
)
def test_a_typo_never_reaches_the_hub(monkeypatch, reference, message):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=message):
        load_model(reference)


def test_a_hub_id_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"stallscope\[hub\]"):
        load_model("acme/plain")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows(encoding):
    Path("saved.json").write_bytes(CONFIG.encode(encoding))
    assert load_model("saved.json").layer_count == 3


UNUSABLE = {
    "not valid JSON: .* line 1": b"{,}",
    "not valid JSON: 'utf-8'": b'{"a": "\xff"}',
    "expected a JSON object": b"[]",
    "nested too deeply": b"[" * 500_000,
    "larger than the limit of 4,096 KiB": b" " * (MAX_CONFIG_BYTES + 1),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_unusable_configs(message):
    Path("bad.json").write_bytes(UNUSABLE[message])
    with pytest.raises(InputError, match=f"bad.json: {message}"):
        load_model("bad.json")


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        body = HUB_FILES.get(self.path, "").encode()
        self.send_response(200 if body else 404)
        if not body:
            self.send_header(
                "X-Error-Code", "RepoNotFound" if "typo" in self.path else "EntryNotFound"
            )
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(body):040}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_a_hub_id_fetches_the_config_files_alone(tmp_path):
    pytest.importorskip("huggingface_hub")
    # In a process of its own, since the client reads HF_ENDPOINT when it is imported.
    script = """
from stallscope.scenarios.models.source import load_model
for hub_id in ("acme/plain", "acme/embedder", "acme/native", "acme/typo"):
    model = load_model(hub_id)
    print(model.name, model.layer_count, model.max_seq_length)
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.requested_paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if "HF_" not in key} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.stdout.splitlines() == ["plain 3 None", "embedder 3 256", "native 4 None"]
    assert (
        "InputError: acme/typo: not a local path, and the hub gave no config.json" in result.stderr
    )
    assert {Path(path).name for path in hub.requested_paths} == {
        "config.json",
        "params.json",
        "sentence_bert_config.json",
    }
