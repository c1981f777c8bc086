from stallscope.harness.watchdog.samplers.probe import findings

IDLE = "scheduler.run_steps(30); time.sleep(0.35); scheduler.run_steps(30)"


def add_request(token_count):
    return f"scheduler._add_request_to_queue(Req(range({token_count})))"


def test_requests_finish_and_share_a_prefix(sglang):
    sample = sglang.execute(add_request(600), add_request(300), IDLE).reader.read_sample()
    assert (sample.finished_tokens, sample.running_count, sample.kv_usage) == (902, 0, 0)
    assert (sample.ranks[0].steps_completed, sample.ranks[0].calls_completed) == (2, 4)
    assert not sample.disabled_hooks
    shapes = sglang.reader.read_requests()
    assert [(s.state, s.prefix_tokens) for s in shapes] == [("finished", 0), ("finished", 256)]
    assert sglang.reader.read_environment().model == {"model_type": "llama"}


def test_an_admission_stall_has_an_exact_boundary_and_ends_with_its_request(sglang):
    sample = sglang.execute(add_request(12_000), IDLE).reader.read_sample()
    refusal = findings.find_scheduler_stall(sample).scheduler.refusal
    assert (refusal.pools[0].required_blocks, refusal.pools[0].free_blocks) == (12_004, 10_000)
    assert findings.estimate_admission_boundary(refusal) == 9997

    sglang.execute("scheduler.waiting_queue.clear(); scheduler.run_steps()")
    assert not findings.find_scheduler_stall(sglang.reader.read_sample())
    sglang.execute(add_request(9996), add_request(9997), IDLE)
    states = [shape.state for shape in sglang.reader.read_requests()]
    assert states == ["cancelled", "finished", "waiting"]


def test_a_blocked_attention_call_is_located(sglang):
    sglang.execute(
        add_request(5000),
        "scheduler.tp_worker.model_runner.on_layer = lambda layer: layer == 1 and block()",
        "scheduler.run_steps()",
    )
    assert findings.find_stream_stall(sglang.reader.read_sample(), 0).location == (
        "the attention call of layer 1 in step 1 "
        "(5,000 query tokens over 5,000, 32 heads of size 128)"
    )


def test_a_pause_is_a_phase(sglang):
    sample = sglang.execute("scheduler.pause_generation(None)").reader.read_sample()
    assert findings.find_explaining_phase(sample).phase == "pause"
    assert not sglang.execute("scheduler.continue_generation(None)").reader.read_sample().phases


def test_only_the_first_rank_publishes_the_scheduler(start_server):
    sample = start_server("sglang", "scheduler = Scheduler(tp_rank=1)").reader.read_sample()
    assert (sample.schedulers, [rank.rank for rank in sample.ranks]) == ([], [1])


def test_disaggregation_is_listed_as_missing_evidence(start_server):
    server = start_server("sglang", "scheduler = Scheduler(disaggregation_mode='DECODE')")
    sample = server.reader.read_sample()
    assert (sample.schedulers, sample.disabled_hooks[0].name) == ([], "scheduler")
