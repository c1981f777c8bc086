"""The classes of vLLM that the probe hooks, with the same names and block arithmetic."""

import enum
import json
from types import SimpleNamespace

RequestStatus = enum.IntEnum(
    "RequestStatus",
    "WAITING WAITING_FOR_REMOTE_KVS RUNNING PREEMPTED FINISHED_LENGTH_CAPPED FINISHED_ABORTED",
)
PauseState = enum.IntEnum("PauseState", "UNPAUSED PAUSED_ALL")
CHUNK_TOKENS = 2048
BLOCK_COUNT = 800


class Request:
    def __init__(self, request_id, prompt_token_ids, max_tokens=2, cache_salt=None):
        self.request_id, self.prompt_token_ids = request_id, prompt_token_ids
        self.max_tokens, self.cache_salt = max_tokens, cache_salt
        self.num_prompt_tokens = self.num_tokens = len(prompt_token_ids)
        self.num_computed_tokens = self.num_output_tokens = self.num_preemptions = 0
        self.status = RequestStatus.WAITING

    def is_finished(self):
        return self.status > RequestStatus.PREEMPTED


class FullAttentionManager:
    block_size = 128

    def get_num_blocks_to_allocate(self, request_id, num_tokens):
        return -(-num_tokens // self.block_size)


class SlidingWindowManager(FullAttentionManager):
    block_size = 256


class Coordinator:
    def __init__(self):
        self.single_type_managers = [SlidingWindowManager() for _ in range(5)]
        self.single_type_managers.append(FullAttentionManager())

    def get_num_blocks_to_allocate(self, request_id, num_tokens):
        managers = self.single_type_managers
        return sum(m.get_num_blocks_to_allocate(request_id, num_tokens) for m in managers)


class Scheduler:
    def __init__(self):
        self.requests, self.running, self.held_blocks = {}, [], {}
        self.pause_state = PauseState.UNPAUSED
        self.connector = None
        self.chunk_tokens = CHUNK_TOKENS
        self.skips_refused_requests = False
        pool = SimpleNamespace(
            num_gpu_blocks=BLOCK_COUNT, get_num_free_blocks=self.count_free_blocks
        )
        self.kv_cache_manager = SimpleNamespace(block_pool=pool, coordinator=Coordinator())

    def count_free_blocks(self):
        return BLOCK_COUNT - 1 - sum(self.held_blocks.values())

    def add_request(self, request):
        self.requests[request.request_id] = request

    def set_pause_state(self, pause_state):
        self.pause_state = pause_state

    def admit_requests(self):
        for key, request in self.requests.items():
            if request.status == RequestStatus.WAITING and self.pause_state.name == "UNPAUSED":
                block_count = self.kv_cache_manager.coordinator.get_num_blocks_to_allocate(
                    request_id=key, num_tokens=request.num_tokens
                )
                if block_count <= self.count_free_blocks():
                    self.held_blocks[key], request.status = block_count, RequestStatus.RUNNING
                    self.running.append(request)
                    yield SimpleNamespace(req_id=key, num_computed_tokens=0)
                elif not self.skips_refused_requests:
                    return

    def schedule(self):
        cached = SimpleNamespace(
            req_ids=[request.request_id for request in self.running],
            num_computed_tokens=[request.num_computed_tokens for request in self.running],
        )
        new_requests, counts = list(self.admit_requests()), {}
        for request in self.running:
            if count := min(request.num_tokens - request.num_computed_tokens, self.chunk_tokens):
                counts[request.request_id] = count
                request.num_computed_tokens += count
        return SimpleNamespace(
            scheduled_new_reqs=new_requests,
            scheduled_cached_reqs=cached,
            num_scheduled_tokens=counts,
            total_num_scheduled_tokens=sum(counts.values()),
        )

    def update_from_output(self, scheduler_output, model_runner_output):
        for request in map(self.requests.get, scheduler_output.num_scheduled_tokens):
            if request.num_computed_tokens == request.num_tokens:
                request.num_tokens += 1
                request.num_output_tokens += 1
                if request.num_output_tokens == request.max_tokens:
                    self.finish_request(request.request_id, RequestStatus.FINISHED_LENGTH_CAPPED)

    def finish_request(self, request_id, status=RequestStatus.FINISHED_ABORTED):
        self.requests[request_id].status = status
        self._free_request(self.requests[request_id])
        self.running = [request for request in self.running if not request.is_finished()]

    def _free_request(self, request):
        del self.requests[request.request_id]
        self.held_blocks.pop(request.request_id, None)


class AttentionImpl:
    def forward(self, on_call):
        on_call()


class Worker:
    def __init__(self, vllm_config, rank):
        self.vllm_config, self.rank = vllm_config, rank
        self.on_layer = lambda layer: None

    def compile_or_warm_up_model(self):
        pass

    def execute_model(self, scheduler_output):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        for index, layer in enumerate(layers if scheduler_output.num_scheduled_tokens else ()):
            layer.impl.forward(lambda index=index: self.on_layer(index))

    def sample_tokens(self, grammar_output):
        return "output"

    def sleep(self, level=1):
        pass

    def wake_up(self, tags=None):
        pass


class WorkerWrapperBase:
    def __init__(self, worker):
        self.worker = worker

    def init_device(self):
        pass


class EngineCore:
    def __init__(self, rank=0, device_type="cpu"):
        self.vllm_config = create_config(device_type)
        self.worker = Worker(self.vllm_config, rank)
        WorkerWrapperBase(self.worker).init_device()
        self.worker.compile_or_warm_up_model()
        self.scheduler = Scheduler()

    def run_steps(self, step_count=1):
        for _ in range(step_count):
            output = self.scheduler.schedule()
            self.worker.execute_model(output)
            self.scheduler.update_from_output(output, self.worker.sample_tokens(None))


def create_config(device_type):
    layers = {
        f"model.layers.{index}.self_attn.attn": SimpleNamespace(
            impl=AttentionImpl(), num_heads=32, head_size=256, sliding_window=window
        )
        for index, window in enumerate((1024, 1024, None))
    }
    hf_config = SimpleNamespace(
        to_json_string=lambda use_diff: json.dumps({"model_type": "gemma4_text"})
    )
    return SimpleNamespace(
        model_config=SimpleNamespace(hf_config=hf_config, max_model_len=73728),
        cache_config=SimpleNamespace(block_size=128),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=CHUNK_TOKENS),
        parallel_config=SimpleNamespace(
            data_parallel_rank=0, world_size=2, pipeline_parallel_size=1
        ),
        device_config=SimpleNamespace(device_type=device_type),
        compilation_config=SimpleNamespace(static_forward_context=layers),
    )
