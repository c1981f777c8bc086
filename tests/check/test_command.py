import json
import subprocess
import sys

import typer
from support.scripted_server import start_scripted_server
from typer.testing import CliRunner

from stallscope.harness.check import check_model, render
from stallscope.harness.cli.check import check
from stallscope.scenarios.models.source import load_model


def invoke_check(arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, arguments.split())


def test_json_lists_every_layer_and_the_findings():
    result = invoke_check(
        "--model gemma-4-31b --json --tensor-parallel 2 --engine vllm==0.19.1 --gpu h100"
    )
    printed = json.loads(result.stdout)
    sliding = {"kind": "sliding", "heads": 32, "kv_heads": 16, "head_dim": 256, "window": 1024}
    full = {"kind": "full", "heads": 32, "kv_heads": 4, "head_dim": 512, "window": None}
    assert printed["layers"] == ([sliding] * 5 + [full]) * 10
    assert all(finding["fix"] and finding["arithmetic"] for finding in printed["findings"])
    assert result.exit_code == 1


def test_no_findings_exit_with_0_and_notes_are_shown():
    result = invoke_check("--model llama-3.1-8b --gpu h100")
    assert "note: RoPE scaling 'llama3' is not modelled" in result.stdout
    assert result.stdout.endswith("0 findings.\n")
    assert result.exit_code == 0


def test_every_option_reaches_the_arithmetic():
    result = invoke_check(
        "--model gemma-4-31b --engine generic --gpu a100 --block-size 32 --pool-blocks 295 "
        "--chunk-size 2K --max-length 8192+1024+200 --kv-memory-gib 1GB"
    )
    text = " ".join(result.stdout.split())
    for figure in (
        "cdiv(9,416, 32) = 295 blocks needed; 295 - 1 reserved = 294 free",
        "maximum length of 9,472",
        "chunk size 2,048",
        "294,912 bytes of shared memory; sm_80 has 166,912.",
        "only 1 GiB are available",
    ):
        assert figure in text


def test_json_names_the_kind_of_every_layer():
    kinds = {
        preset: json.loads(invoke_check(f"--model {preset} --json").stdout)["layers"]
        for preset in ("deepseek-v3", "qwen3.5-27b", "llama-4-scout")
    }
    assert {preset: [each["kind"] for each in layers] for preset, layers in kinds.items()} == {
        "deepseek-v3": ["latent"] * 61,
        "qwen3.5-27b": (["recurrent"] * 3 + ["full"]) * 16,
        "llama-4-scout": (["chunked"] * 3 + ["full"]) * 12,
    }


def test_a_fixed_bug_is_a_note_and_fails_only_the_affected_version():
    arguments = "--model gpt-oss-20b --pool-blocks 12K"
    current, affected = invoke_check(arguments), invoke_check(f"{arguments} --engine vllm==0.19.1")
    assert (current.exit_code, affected.exit_code) == (0, 1)
    assert "note admission-wall" in current.stdout
    assert "limit the length" not in current.stdout
    assert "FAIL admission-wall" in affected.stdout
    assert "affects: vllm>=0.19,<0.20" in affected.stdout


def test_settings_are_read_from_a_server_without_sending_a_prompt(tmp_path):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    pages = {
        "/version": {"version": "0.19.1"},
        "/metrics": 'vllm:cache_config_info{block_size="128",num_gpu_blocks="801"} 1.0\n'
        "vllm:num_requests_running 0.0\nvllm:num_requests_waiting 0.0\n"
        "vllm:kv_cache_usage_perc 0.0\n",
    }
    card = {"owned_by": "vllm", "root": str(tmp_path), "max_model_len": 73_728}
    with start_scripted_server(pages=pages, **card) as server:
        result = invoke_check(f"--url {server.url} --json")
        overridden = invoke_check(f"--url {server.url} --engine vllm==0.20.0")
    report = json.loads(result.stdout)
    assert (report["engine"], report["max_length"]) == ("vllm==0.19.1", 73_728)
    assert report["findings"][0]["figures"]["first_hang"] == 400 * 128 + 1
    assert (result.exit_code, overridden.exit_code) == (1, 0)
    assert not any(body for _, _, body in server.seen)


def test_text_from_a_file_stays_text():
    model = load_model("tiny").model_copy(update={"notes": ("[red]a\x1b[2J\x9b\nb",)})
    assert r"note: [red]a\x1b[2J\x9b\nb" in render.format_text(check_model(model))


def test_torch_and_triton_are_never_imported():
    script = """
import sys
import stallscope.harness.cli.check
from stallscope.harness.check import check_model
check_model("gemma-4-31b")
print(sorted({"torch", "triton", "huggingface_hub"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
