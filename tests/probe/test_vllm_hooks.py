import time

import pytest

from stallscope.harness.watchdog.samplers.probe import findings
from stallscope.harness.watchdog.samplers.probe.reader import ProbeReader

IDLE = "core.run_steps(30); time.sleep(0.35); core.run_steps(30)"


def add_request(name, token_count, options=""):
    return f"scheduler.add_request(Request({name!r}, [7] * {token_count}, {options}))"


def get_hook_names(sample):
    return [hook.name for hook in sample.disabled_hooks]


def test_a_healthy_request_finishes_its_tokens_and_frees_its_blocks(vllm):
    vllm.execute(add_request("a", 5000), "core.run_steps(2)")
    sample = vllm.reader.read_sample()
    (request,) = sample.schedulers[0].requests
    assert (request.state, request.prompt_tokens, request.computed_tokens) == (
        "running",
        5000,
        4096,
    )
    assert (sample.finished_tokens, sample.kv_usage) == (4096, pytest.approx(140 / 799))

    sample = vllm.execute(IDLE).reader.read_sample()
    assert (sample.finished_tokens, sample.running_count, sample.kv_usage) == (5001, 0, 0)
    (rank,) = sample.ranks
    assert (rank.steps_completed, rank.calls_completed, rank.last_completed_layer) == (4, 12, 2)
    assert not (sample.disabled_hooks or rank.pending or findings.find_scheduler_stall(sample))


def test_an_admission_stall_has_block_counts_and_an_exact_boundary(vllm):
    sample = vllm.execute(add_request("a", 40_000), IDLE).reader.read_sample()
    stall = findings.find_scheduler_stall(sample)
    assert (stall.kind, stall.request.prompt_tokens) == ("admission", 40_000)
    assert "requires 1,098 blocks" in stall.evidence[1]
    assert "799 of 799 are free" in stall.evidence[1]
    assert findings.estimate_admission_boundary(stall.scheduler.refusal) == 29_185

    sample = vllm.execute("scheduler.finish_request('a')").reader.read_sample()
    assert not (findings.find_scheduler_stall(sample) or sample.schedulers[0].refusal)
    assert [request.state for request in vllm.reader.read_requests()] == ["cancelled"]
    vllm.execute(add_request("b", 29_184), IDLE)
    assert vllm.reader.read_sample().finished_tokens == 29_185


def test_queueing_behind_a_running_request_is_no_finding(vllm):
    vllm.execute(add_request("a", 20_000, "max_tokens=500"), add_request("b", 20_000), IDLE)
    sample = vllm.reader.read_sample()
    assert (sample.running_count, sample.waiting_count) == (1, 1)
    assert sample.schedulers[0].refusal.request_index == 1
    assert not (findings.find_scheduler_stall(sample) or findings.find_starved_request(sample, 0))


def test_a_request_that_later_ones_overtake_is_starved(vllm):
    vllm.execute("scheduler.skips_refused_requests = True", add_request("long", 40_000))
    for index in range(findings.MIN_OVERTAKEN_COUNT):
        assert not findings.find_starved_request(vllm.reader.read_sample(), 0)
        vllm.execute(add_request(index, 100), "core.run_steps(1)")
    starved = findings.find_starved_request(vllm.reader.read_sample(), 0)
    assert (starved.request.prompt_tokens, starved.request.overtaken_count) == (40_000, 32)


def test_a_running_request_that_gets_no_token_is_a_zero_token_step(vllm):
    vllm.execute(add_request("a", 5000), "core.run_steps(); scheduler.chunk_tokens = 0", IDLE)
    stall = findings.find_scheduler_stall(vllm.reader.read_sample(), idle_seconds=0.3)
    assert (stall.kind, stall.request.computed_tokens) == ("zero_token_step", 2048)


def test_a_blocked_attention_call_is_located_and_its_rank_is_behind(start_server):
    servers = [
        start_server("vllm", f"core = EngineCore(rank={rank}); scheduler = core.scheduler")
        for rank in range(3)
    ]
    with ProbeReader(lambda: [server.process.pid for server in servers]) as reader:
        for server in servers:
            server.execute(add_request("a", 5000), "core.run_steps()")
        reader.read_sample()
        # The majority is behind.
        for server, layer in zip(servers, (2, 1, 1), strict=True):
            server.execute(f"core.worker.on_layer = lambda i: i == {layer} and block()")
            server.execute("core.run_steps()")
        assert not findings.find_stream_stall(reader.read_sample(), 0.05)
        time.sleep(0.06)
        sample = reader.read_sample()
    stall = findings.find_stream_stall(sample, 0.05)
    assert stall.location == (
        "the attention call of layer 1 in step 2 "
        "(2,048 query tokens over 4,096, 32 heads of size 256, window 1,024) on rank 1"
    )
    assert stall.max_expected_seconds == 2 * stall.operation.earlier_call.max_seconds
    assert [rank.rank for rank in findings.find_lagging_ranks(sample)] == [1, 2]
    assert [rank.last_completed_layer for rank in sample.ranks] == [1, 0, 0]


@pytest.mark.parametrize(
    ("phase", "start", "end"),
    [
        ("compile", "from triton.runtime import build; build._build(block)", "resume"),
        ("sleep", "core.worker.sleep(level=1)", "core.worker.wake_up()"),
        (
            "pause",
            "scheduler.set_pause_state(PauseState.PAUSED_ALL)",
            "scheduler.set_pause_state(PauseState.UNPAUSED)",
        ),
        (
            "kv_transfer",
            "scheduler.connector = object(); load = Request('load', [1]); "
            "load.status = RequestStatus.WAITING_FOR_REMOTE_KVS; scheduler.add_request(load)",
            "scheduler.finish_request('load')",
        ),
    ],
)
def test_a_phase_explains_a_pause_until_it_ends(vllm, phase, start, end):
    sample = vllm.execute(add_request("a", 40_000), start, IDLE).reader.read_sample()
    assert findings.find_explaining_phase(sample).phase == phase
    assert not findings.find_scheduler_stall(sample)
    sample = vllm.execute(end).reader.read_sample()
    assert not findings.find_scheduler_stall(sample)
    sample = vllm.execute("time.sleep(1); core.run_steps()", IDLE).reader.read_sample()
    assert findings.find_scheduler_stall(sample)


def test_recent_requests_have_shared_prefixes_and_no_content(vllm):
    marker = 0x5A5A5A5A5A5A
    vllm.execute(
        f"base = [{marker} + i for i in range(1000)]",
        "scheduler.add_request(Request('secret-id', base))",
        "scheduler.add_request(Request('b', base[:600] + [1] * 600))",
        "scheduler.add_request(Request('c', base[:40] + [2] * 600))",
        "scheduler.add_request(Request('d', base, cache_salt='secret-salt'))",
        "core.run_steps(3)",
    )
    shapes = vllm.reader.read_requests()
    assert [(s.prompt_tokens, s.prefix_request_index, s.prefix_tokens) for s in shapes] == [
        (1000, None, 0),
        (1200, 0, 512),
        (640, 1, 32),
        (1000, None, 0),
    ]
    assert {(s.state, s.output_tokens) for s in shapes} == {("finished", 2)}
    vllm.execute(
        "from stallscope_probe import segment; data = bytes(segment.get_segment()._memory)",
        f"assert b'secret-' not in data and b'{marker}' not in data and b'ZZZZ' not in data",
    )


def test_the_request_ring_is_bounded_and_keeps_an_active_request(vllm):
    vllm.execute(
        "scheduler.skips_refused_requests = True",
        add_request("long", 40_000),
        "for i in range(5000): scheduler.add_request(Request(i, [1], 1)); core.run_steps()",
    )
    indices = [shape.index for shape in vllm.reader.read_requests()]
    assert indices == [0, *range(5001 - 4095, 5001)]
    vllm.execute("for i in range(5000): scheduler.add_request(Request(i, [1], 1))")
    sample = vllm.reader.read_sample()
    assert (sample.waiting_count, sample.disabled_hooks) == (5001, [])
    assert len(sample.model_dump_json()) < 2500


def test_the_environment_is_published_without_secrets(start_server):
    arguments = ["--api-key", "hunter2-key-1234", "--port", "8000"]
    server = start_server("vllm", "core = EngineCore()", arguments=arguments)
    environment = server.reader.read_environment()
    assert environment.command[-4:] == ["--api-key", "[removed]", "--port", "8000"]
    assert (environment.server, environment.versions["vllm"]) == ("vllm", "0.20.0")
    assert environment.model == {"model_type": "gemma4_text"}
    assert environment.settings["max_num_batched_tokens"] == 2048


@pytest.mark.parametrize(
    ("change", "hook_name"),
    [
        ("del FullAttentionManager.block_size; mock.Coordinator = lambda: None", "admission"),
        ("Request.cache_salt = property(lambda _: 1 / 0, lambda *_: None)", "scheduler"),
        ("mock.create_config = lambda _, create=create_config: create('tpu')", "steps"),
    ],
)
def test_a_hook_that_does_not_fit_disables_only_itself(start_server, change, hook_name):
    server = start_server("vllm", "import mock_vllm as mock", change)
    server.execute(
        "core = EngineCore(); scheduler = core.scheduler; request = Request('a', [1] * 100)",
        "FullAttentionManager.block_size = 128",
        "scheduler.kv_cache_manager.coordinator = Coordinator()",
        "scheduler.add_request(request); core.run_steps(3); assert request.is_finished()",
    )
    sample = server.reader.read_sample()
    assert get_hook_names(sample) == [hook_name]
    assert bool(sample.schedulers) == (hook_name != "scheduler")
    assert bool(sample.ranks) == (hook_name != "steps")


def test_hooks_that_never_ran_are_missing_evidence(start_server):
    assert get_hook_names(start_server("vllm").reader.read_sample()) == ["scheduler", "steps"]


def test_an_exception_of_the_server_passes_through_and_ends_the_step(vllm):
    vllm.execute(
        add_request("a", 100),
        "core.worker.on_layer = lambda layer: 1 / 0",
        "try: core.run_steps(); raise SystemExit\nexcept ZeroDivisionError: pass",
    )
    sample = vllm.reader.read_sample()
    assert not (sample.disabled_hooks or sample.ranks[0].pending)


def test_a_forked_child_does_not_write_to_the_segment_of_its_parent(vllm):
    vllm.execute(
        f"if not os.fork(): {add_request('a', 100)}; core.run_steps(3); os._exit(0)",
        "assert os.wait()[1] == 0",
    )
    sample = vllm.reader.read_sample()
    assert (sample.schedulers[0].iteration_count, sample.ranks[0].steps_started) == (0, 0)


def test_the_probe_does_not_keep_a_discarded_engine_alive(vllm):
    vllm.execute(
        add_request("a", 100),
        "core.run_steps(3); import gc, weakref; worker = weakref.ref(core.worker)",
        "del core, scheduler; gc.collect(); assert worker() is None",
        "core = EngineCore(); scheduler = core.scheduler",
    )
    assert not vllm.reader.read_sample().disabled_hooks
    assert "scheduler" in get_hook_names(vllm.execute("other = EngineCore()").reader.read_sample())
