"""Real llama.cpp servers for tests and benchmarks, with a model of random weights."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from support.cli import ROOT, wait_until

PROGRAM = shutil.which(
    "llama-server", path=os.pathsep.join([str(ROOT / ".tools/llama/bin"), *os.get_exec_path()])
)
WIDTH = 64


def write_model(path, prefers_bytes=False):
    import gguf

    marks = ["<unk>", "<s>", "</s>"]
    raw = [f"<0x{byte:02X}>" for byte in range(256)]
    words = ["\u2581", *(f"w{number}" for number in range(60))]
    kinds = gguf.TokenType
    vocabulary = marks + raw + words
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2**17)
    writer.add_block_count(2)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary)
    writer.add_token_types(
        [kinds.CONTROL] * len(marks) + [kinds.BYTE] * len(raw) + [kinds.NORMAL] * len(words)
    )

    random = np.random.default_rng(1)
    embedding, output = random.normal(size=(2, len(vocabulary), WIDTH))
    # Either only whole words are likely, or also bytes that are not valid UTF-8 alone.
    output[: len(marks) + 128 if prefers_bytes else -len(words)] = 0
    tensors = {"token_embd": embedding, "output": output, "output_norm": np.ones(WIDTH)}
    for layer in ("blk.0", "blk.1"):
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"{layer}.{name}"] = np.ones(WIDTH)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"{layer}.{name}"] = random.normal(scale=1 / WIDTH, size=(WIDTH, WIDTH))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_command(model, *flags):
    """The command and the URL at which it will answer. No `model` means router mode."""
    port = find_free_port()
    model_flags = ["-m", str(model), "--alias", "tiny"] if model else []
    defaults = f"--host 127.0.0.1 --port {port} -c 32768 -np 1 -t 1 --offline"
    return [PROGRAM, *model_flags, *defaults.split(), *flags], f"http://127.0.0.1:{port}"


@contextmanager
def start_server(model, *flags):
    """Yields the process, with its `url`."""
    command, url = build_command(model, *flags)

    def is_ready():
        assert process.poll() is None, "llama-server exited"
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as process:
        try:
            wait_until(is_ready)
            process.url = url
            yield process
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children():
                    child.kill()
                    remove_shared_memory(child.pid)
            process.kill()
            remove_shared_memory(process.pid)


def remove_shared_memory(pid):
    """Its OpenMP runtime keeps a file in shared memory, which only a clean exit removes."""
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink(missing_ok=True)


if __name__ == "__main__":
    # Writes a model to the given path, and prints a URL and the command that serves it there.
    command, url = build_command(write_model(sys.argv[1]))
    print(url, shlex.join(command), sep="\n")
