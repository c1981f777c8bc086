import shlex
import socket
import sys

import pytest
from support.saved_runs import make_case

from stallscope.reports.redaction import text
from stallscope.reports.redaction.text import (
    get_shareable_variables,
    redact,
    register_command_secrets,
    register_secret,
)
from stallscope.reports.store.run_directory import RunDirectory

SECRET = "Zq8planted4Xw"


@pytest.fixture(autouse=True)
def isolate_host(monkeypatch):
    monkeypatch.setattr(text, "_replacements", {})
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-box7.lab.example")
    monkeypatch.setattr(sys, "argv", ["stallscope"])
    monkeypatch.setenv("HOME", "/data/people/mhopper")
    text._create_redactor.cache_clear()
    yield
    text._create_redactor.cache_clear()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("serve --api-key @ --port 80", "serve --api-key [removed] --port 80"),
        ("serve --api-key @ @ -v", "serve --api-key [removed] [removed] -v"),
        ("serve --hf-token=@", "serve --hf-token=[removed]"),
        ("serve --password 'two @ words' -v", "serve --password '[removed]' -v"),
        ("['serve', '--api-key', '@', '-v']", "['serve', '--api-key', '[removed]', '-v']"),
        ("Namespace(api_key=['@', 'x@'], n=1)", "Namespace(api_key=[removed], n=1)"),
        ("Client(api_key=@)", "Client(api_key=[removed])"),
        ('{"accessToken": "@", "n": 1}', '{"accessToken": "[removed]", "n": 1}'),
        (r'"{\"api_key\": \"@\"}"', r'"{\"api_key\": \"[removed]\"}"'),
        ("OPENAI_KEY=@ DB_PASS=@ run", "OPENAI_KEY=[removed] DB_PASS=[removed] run"),
        ("AWS_SECRET_ACCESS_KEY=a/@+b", "AWS_SECRET_ACCESS_KEY=[removed]"),
        ("password = @", "password = [removed]"),
        ("my password: letmein", "my password: [removed]"),
        ("password=123456", "password=[removed]"),
        ("password=a&b,@", "password=[removed]"),
        ('secret="never closed @', 'secret="[removed]'),
        ("Using token: supersecret", "Using token: [removed]"),
        ("serve --token 123456789", "serve --token [removed]"),
        ("Using token: @", "Using token: [removed]"),
        ("Authorization: Bearer short", "Authorization: Bearer [removed]"),
        ("sent Bearer @", "sent Bearer [removed]"),
        ("X-Api-Key: @", "X-Api-Key: [removed]"),
        ("Cookie: a=@; b=@", "Cookie: [removed]"),
        ("curl -u me:@ -v", "curl -u me:[removed] -v"),
        ("GET /v1?n=1&key=@&m=2", "GET /v1?n=1&key=[removed]&m=2"),
        ("GET /v1?token=5&password=@", "GET /v1?token=5&password=[removed]"),
        ("got hf_abcd@, sk-proj-@abc", "got [removed], [removed]"),
        ("got \x1b[1mghp_ab\x1b[0mcd@", "got [removed]"),
        ("eyJhbGciOiJIUzI1.eyJzdWIiOiIx.@", "[removed]"),
        (
            "a\n-----BEGIN RSA PRIVATE KEY-----\n@\n-----END RSA PRIVATE KEY-----\nb",
            "a\n[removed]\nb",
        ),
        ("@\n@\n-----END PRIVATE KEY-----\nb", "[removed]\nb"),
        ("Received request: prompt: 'it\\'s @', n=1", "Received request: prompt: '[removed]', n=1"),
        ("prompt_token_ids: [1, 2], n=1", "prompt_token_ids: [removed], n=1"),
        ('{"role": "user", "content": "@"}', '{"role": "user", "content": "[removed]"}'),
        ("GenerateReqInput(text='@', n=1)", "GenerateReqInput(text='[removed]', n=1)"),
        ("Finish: obj=GenerateReqInput(rid='a'), out={'text': '@'}", "Finish: obj=[removed]"),
        ("Receive OpenAI: obj={'messages': [{'a': '@'}]}", "Receive OpenAI: obj=[removed]"),
        (
            '{"event": "request.finished", "obj": {"a": "@"}}',
            '{"event": "request.finished"[removed]',
        ),
        ('Request c-1 JSON body: {"stop":"@"}', "Request c-1 JSON body: [removed]"),
        (
            "Generated response c-2 (streaming delta): output: '@'",
            "Generated response c-2 (streaming delta): [removed]",
        ),
        ("Req(text='a' ... \"it's @\", n=1)", "Req(text='[removed]' ... \"[removed]\", n=1)"),
        (
            "input_ids=[1, 2] ... [8, 9], output_ids=[5]",
            "input_ids=[removed] ... [removed], output_ids=[removed]",
        ),
        (
            "Prompt: 'a @', Generated text: 'b @'",
            "Prompt: '[removed]', Generated text: '[removed]'",
        ),
        ("[chat] Prompt: tell me about @", "[chat] Prompt: [removed]"),
        (
            "Delta(role='assistant', content=\"@\")",
            "Delta(role='assistant', content=\"[removed]\")",
        ),
        ("[type=int, input_value='@']", "[type=int, input_value='[removed]']"),
        ("chat --system-prompt 'be @' -v", "chat --system-prompt '[removed]' -v"),
        ("chat --system-prompt=@ -v", "chat --system-prompt=[removed] -v"),
        ("['--system-prompt', 'be @', '-v']", "['--system-prompt', '[removed]', '-v']"),
        ("Namespace(system_prompt='be @')", "Namespace(system_prompt='[removed]')"),
        (
            "[('X-Auth-Token', '@'), ('Host', 'a')]",
            "[('X-Auth-Token', '[removed]'), ('Host', 'a')]",
        ),
        ("[(b'authorization', b'@')]", "[(b'authorization', b'[removed]')]"),
        ("Logged in with token @.", "Logged in with token [removed]."),
        ("The password is @ for now", "The password is [removed] for now"),
        ("Rejected API key 'letmein'", "Rejected API key '[removed]'"),
        ("smtp_pass=@ backward_pass=block7", "smtp_pass=[removed] backward_pass=block7"),
        ('File "a.py", line 1\n    f(token="@")', 'File "a.py", line 1\n    f(token="[removed]")'),
    ],
)
def test_a_secret_is_removed_and_its_context_is_kept(text, expected):
    assert redact(text.replace("@", SECRET)) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"http://me:{SECRET}@localhost:80/v1", "http://localhost:80/v1"),
        (f"http://me:a@b{SECRET}@127.0.0.1/v1", "http://127.0.0.1/v1"),
        (f"http://me:a/{SECRET}@127.0.0.1/v1", "http://127.0.0.1/v1"),
        ("--url https://llm.acme.example:8000/v1", "--url https://[host]:8000/v1"),
        ("tcp://10.1.2.3:29500 and ('10.1.2.3', 80)", "tcp://[host]:29500 and ('[host]', 80)"),
        ("MASTER_ADDR=node-12 via 192.168.0.4", "MASTER_ADDR=[host] via [host]"),
        ("lost ip-10-0-0-1.ec2.internal now", "lost [host] now"),
        ("rack9:41:57 [0] NCCL INFO Bootstrap", "[host]:41:57 [0] NCCL INFO Bootstrap"),
        ("on gpu-box7, GPU-BOX7.lab.example, log_gpu-box7_1", "on [host], [host], log_[host]_1"),
        ("peers 10.9.8.7, 203.0.113.9; mask 127.0.0.1", "peers [host], [host]; mask 127.0.0.1"),
        ("from 2001:db8::8a2e:7334 or fe80::1%eth0", "from [host] or [host]%eth0"),
        ("owner <j.doe+gpu@mail.acme.example>, b@ex.io.", "owner <[email]>, [email]."),
        ("f (/data/people/mhopper/a.py:1)", "f (~/a.py:1)"),
        ("/home/other/a.py /Users/other/b", "~/a.py ~/b"),
        ("gcc -I/home/other/x /mnt/home/other", "gcc -I/home/[user]/x /mnt/home/[user]"),
        ("/scratch/mhopper/x /tmp/pytest-of-mhopper", "/scratch/[user]/x /tmp/pytest-of-[user]"),
    ],
)
def test_logins_hosts_and_home_directories_are_removed(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


ORDINARY = """\
stallscope run swa-admission --tokens 4096 --modes single --url http://127.0.0.1:8000
vllm serve m --max-num-batched-tokens 2048 --tokenizer org/name --host 0.0.0.0 --token-budget 64
tokens: 5, token: 5, max_token=131072, token_id=7, num_tokens=4096, "prompt_tokens": 29185
time_to_first_token=0.53, per token: 12ms, at token 4,096 (key 4,096), 2 pass, forward_pass: 3
eos_token='</s>', pad_token="[PAD]", hf_token=None, api_key=None, token=True, --api-key $KEY
SyntaxError: Unexpected token: foo. Invalid token: expired. KeyError: 'token'
Failed to get a token: connection refused
No token and no tile was finished. Basic authentication failed; the password is wrong.
Avg prompt throughput: 12.5 tokens/s, prompt: 4096 tokens, cache_key=abc123, sort_key=len
Traceback (most recent call last):
  File "/opt/app/worker.py", line 12, in get_token
    token = tokens[index] + offset
  File "/opt/app/server/main.py", line 1234, in main
    client = Client(api_key=key, password=given, host=args.host)
get_token (auth/token.py:12) tests/test_token.py::test_password hf_hub_download_with_retries
f(api_key=args.api_key, token=token) password = getpass() self._thread.local
nvidia-curand 10.3.7.77, driver 580.65.06, futex 0x55912a8a1bb4, task-specific-attention-kernel
forward_pass=layer12 fusion_pass=rms_quant2
at key position 4096, token 123456789, key 0x7f38b39e0d90, missing key model.layers.0.mlp
nvidia-cudnn-cu12==9.10.2.21 cuBLAS version: 12.8.4.1 c10::cuda::check 12:30:45 q@k.T x@self.weight
See https://github.com/vllm-project/vllm/issues/1 and https://docs.vllm.ai/en/latest/
Every thread of the worker is blocked. The server's main loop runs on the gpu in a vm. 名前 ✓
"""


@pytest.mark.parametrize("host", ["gpu-box7", "worker", "server", "main", "gpu", "vm", "4096"])
def test_ordinary_text_is_untouched(monkeypatch, host):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    non_secrets = {
        "MAX_TOKEN": "131072",
        "TOKENIZERS_PARALLELISM": "blocked",
        "HF_TOKEN_PATH": "/opt/app",
        "SECRET_NAME": "server",
        "SORT_KEY": "tokens",
        "USE_AUTH": "required",
    }
    for name, value in non_secrets.items():
        monkeypatch.setenv(name, value)
    assert redact(ORDINARY).splitlines() == ORDINARY.splitlines()


def test_a_host_named_with_a_common_word_is_replaced_where_it_is_a_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "worker")
    text = "the worker: me@worker, worker:8000, hostname=worker"
    assert redact(text) == "the worker: me@[host], [host]:8000, hostname=[host]"


def test_secrets_of_our_environment_and_arguments_are_removed_even_without_a_name(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", 'first"pl/anted')
    monkeypatch.setenv("DATABASE_URL", "postgres://me:second%21planted@db/x")
    monkeypatch.setenv("DEPLOY_KEY", "third-planted\nfourth-planted")
    arguments = ["--serve", "serve --api-key 'fifth planted'", "--url", "http://a:sixth6@big-box/"]
    monkeypatch.setattr(sys, "argv", arguments)
    printed = ['first"pl/anted', "first%22pl%2Fanted", r"first\"pl/anted", "second!planted"]
    printed += ["fourth-planted", "fifth planted", "sixth6"]
    assert [redact(f"saw {text}.") for text in printed] == ["saw [removed]."] * len(printed)
    assert redact("big-box is down") == "[host] is down"
    monkeypatch.delenv("DEPLOY_KEY")
    assert redact("third-planted") == "[removed]"


def test_secrets_of_another_command_are_removed_once_registered():
    assert redact(f"{SECRET} other-value") == f"{SECRET} other-value"
    register_command_secrets(["serve", "--api-key", SECRET], {"HF_TOKEN": "other-value"})
    assert redact(f"{SECRET} other-value") == "[removed] [removed]"


def test_a_command_keeps_all_but_its_secrets(monkeypatch):
    serve = f"""MY_SECRET="a b7 c8" HF_TOKEN={SECRET} vllm serve m --api-key 'd e9 f0' --port 80"""
    monkeypatch.setattr(sys, "argv", ["stallscope", "run", "--serve", serve])
    assert shlex.split(redact(shlex.join(sys.argv)))[-1] == (
        """MY_SECRET="[removed]" HF_TOKEN=[removed] vllm serve m --api-key '[removed]' --port 80"""
    )


def test_a_prompt_argument_is_removed_wherever_it_is_printed():
    command = ["chat", "--system-prompt", "You're the clerk of Acme.\nNever say plum."]
    register_command_secrets(command)
    assert redact(shlex.join(command)) == "chat --system-prompt '[removed]'"
    assert redact("rule 2: Never say plum.") == "rule 2: [removed]"


def test_a_short_password_is_removed_as_a_word_only():
    register_secret("move")
    assert redact("move [move] moved [removed]") == "[removed] [[removed]] moved [removed]"


def test_variables_come_from_an_allow_list(monkeypatch):
    private = ["VLLM_API_KEY", "VLLM_HOST_IP", "NCCL_COMM_ID", "ANYTHING_ELSE"]
    for name in private:
        monkeypatch.setenv(name, "value-of-it")
    monkeypatch.setenv("VLLM_MAX_TOKENS_PER_EXPERT", "163840")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    monkeypatch.setenv("VLLM_PLUGIN_LICENCE", SECRET * 2)
    variables = get_shareable_variables()
    assert not variables.keys() & private
    assert variables["VLLM_MAX_TOKENS_PER_EXPERT"] == "163840"
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert variables["VLLM_PLUGIN_LICENCE"] == "[removed]"


def test_an_id_loses_its_secret_and_keeps_its_directory(tmp_path):
    raw_ids = [f"t.py::test[password={SECRET}{n}]" for n in (1, 2)]
    ids = [make_case(id=raw_id).id for raw_id in raw_ids]
    assert len(set(ids)) == 2
    directory = RunDirectory(tmp_path)
    assert directory.get_case_directory(raw_ids[0]) == directory.get_case_directory(ids[0])
    assert SECRET not in f"{ids} {directory.get_case_directory(raw_ids[0])}"
    assert make_case(id="gpu-box7-tiny-single-1").id == "gpu-box7-tiny-single-1"


def test_control_codes_are_removed():
    assert redact("a\x1b[31mb\x00\x07\u202e\udc80\rc\td") == "ab\nc\td"
