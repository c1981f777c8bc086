"""Lines that start with `+` are expected in the filtered log, and lines with `-` are not."""

import pytest

from stallscope.reports.redaction.server_log import filter_server_log

VLLM_LOG = """\
-(APIServer pid=7) INFO 01-10 06:00:00 [utils.py:233] non-default args: {'chat_template': 'fig'}
+(EngineCore pid=9) INFO 01-10 06:00:01 [kv_cache_utils.py:1319] GPU KV cache size: 8,192 tokens
-(APIServer pid=7) DEBUG 01-10 06:00:02 [logger.py:53] Request c-1 details: prompt: 'error fig'
-(APIServer pid=7) WARNING 01-10 06:00:02 [logger.py:84] Request c-1 JSON body: {"a":"fig"}
-(APIServer pid=7) INFO 01-10 06:00:02 [plugin.py:1] a new form of logging, which failed on fig
-(APIServer pid=7) INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 500 Internal Server Error
-(APIServer pid=7) WARNING 01-10 06:00:03 [hermes_tool_parser.py:9] Could not parse fig
+(APIServer pid=7) INFO 01-10 06:00:10 [loggers.py:259] Engine 000: Avg prompt throughput: 0.0
+(EngineCore pid=9) WARNING 01-10 06:00:11 [shm_broadcast.py:1] No available block in 60 seconds
+(EngineCore pid=9) ERROR 01-10 06:00:12 [core.py:1] Traceback (most recent call last):
+(EngineCore pid=9) ERROR 01-10 06:00:12 [core.py:1]   File "core.py", line 3, in step
+(EngineCore pid=9) ERROR 01-10 06:00:12 [core.py:1] TimeoutError: RPC call timed out.
+(EngineCore pid=9) Traceback (most recent call last):
+(EngineCore pid=9)   File "core.py", line 3, in step
+(EngineCore pid=9)     response = queue.get()
+(EngineCore pid=9) queue.Empty
"""
SGLANG_LOG = """\
-[2027-01-10 06:00:00] server_args=ServerArgs(watchdog_timeout=300, chat_template='fig')
-[2027-01-10 06:00:01] Receive: obj=GenerateReqInput(text='an error' ... 'fig')
-and its second line, which failed to mention fig
+[2027-01-10 06:00:02 TP0] Prefill batch, #new-seq: 1, #new-token: 8192, #queue-req: 0
-[2027-01-10 06:00:03] Finish: obj=GenerateReqInput(rid='a'), out={'text': 'fig'}
+[2027-01-10 06:05:03 TP1] Scheduler watchdog timeout (self.watchdog_timeout=300)
+Thread 41 (active): "MainThread"
+    forward_extend (sglang/srt/layers/attention/triton_backend.py:912)
-[2027-01-10 06:05:04] The answer was fig
+Fatal Python error: Segmentation fault
"""
LLAMA_LOG = """\
-srv  log_server_r: request:  {"prompt": "error fig"}
+slot update_slots: id  0 | task 3 | prompt processing progress, n_tokens = 2048
-0.01.204.771 D slot process_toke: next token: 12 'fig error'
+0.01.204.790 E srv  update_slots: failed to decode the batch
+ggml.c:1840: GGML_ASSERT(n > 0) failed
"""


@pytest.mark.parametrize(
    "marked_log", [VLLM_LOG, SGLANG_LOG, LLAMA_LOG], ids=["vllm", "sglang", "llama"]
)
def test_only_diagnostic_lines_remain(marked_log):
    lines = marked_log.splitlines()
    filtered = filter_server_log("\n".join(line[1:] for line in lines))
    remaining = [line for line in filtered.splitlines() if not line.endswith(" omitted]")]
    assert remaining == [line[1:] for line in lines if line[0] == "+"]
    assert filter_server_log(filtered) == filtered


def test_remaining_lines_are_redacted_and_omissions_are_counted():
    log = "starting\nloading\nERROR: login failed for password=Zq8planted4Xw\n"
    expected = "[2 lines omitted]\nERROR: login failed for password=[removed]\n"
    assert filter_server_log(log) == expected


def test_a_repeated_process_prefix_hides_no_level():
    prefix, header = "(APIServer pid=7) ", "01-10 06:00:02 [a.py:1]"
    log = f"{prefix * 9}DEBUG {header} an error about fig\n{prefix * 9}ERROR {header} dead\n"
    assert filter_server_log(log) == f"[1 line omitted]\n{prefix}ERROR {header} dead\n"
