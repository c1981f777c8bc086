"""The classes of SGLang that the probe hooks, with the same names, signatures and budget."""

import enum
import json
from array import array
from types import SimpleNamespace

AddReqResult = enum.Enum("AddReqResult", "CONTINUE NO_TOKEN")
CLIP_MAX_NEW_TOKENS = 4096
POOL_TOKENS = 10_000


class ForwardMode(enum.Enum):
    EXTEND, DECODE = 1, 2

    def is_extend(self):
        return self is ForwardMode.EXTEND

    def is_decode(self):
        return self is ForwardMode.DECODE


class Req:
    def __init__(self, token_ids, max_new_tokens=2):
        self.origin_input_ids = self.full_untruncated_fill_ids = array("q", token_ids)
        self.sampling_params = SimpleNamespace(max_new_tokens=max_new_tokens)
        self.output_ids, self.prefix_indices = [], []
        self.kv_committed_len = self.retraction_count = 0
        self.extra_key = self.finished_reason = None


class PrefillAdder:
    page_size, is_hybrid_swa, rem_total_tokens = 1, False, POOL_TOKENS

    def __init__(self):
        self.can_run_list = []

    def add_one_req(self, req, has_chunked_req):
        token_count = len(req.origin_input_ids) + req.sampling_params.max_new_tokens
        if token_count + self.page_size >= self.rem_total_tokens:
            return AddReqResult.NO_TOKEN
        self.can_run_list.append(req)
        return AddReqResult.CONTINUE


class RadixAttention:
    tp_q_head_num, qk_head_dim, sliding_window_size = 32, 128, -1

    def __init__(self, layer_id):
        self.layer_id = layer_id


class ModelRunner:
    device = "cpu"

    def __init__(self):
        layers = [RadixAttention(0), RadixAttention(1)]
        self.model = SimpleNamespace(modules=lambda: layers)
        self.on_layer = lambda layer: None
        self.attn_backend = SimpleNamespace(
            forward=lambda q, k, v, layer, forward_batch: self.on_layer(layer.layer_id)
        )

    def forward(self, forward_batch):
        for layer in self.model.modules():
            self.attn_backend.forward(None, None, None, layer, forward_batch)


def create_batch(reqs, forward_mode):
    lengths = [len(req.origin_input_ids) + len(req.output_ids) for req in reqs]
    return SimpleNamespace(
        reqs=reqs,
        batch_size=len(reqs),
        forward_mode=forward_mode,
        extend_lens=lengths,
        extend_seq_lens_cpu=lengths,
        extend_prefix_lens_cpu=[0] * len(reqs),
        seq_lens_cpu=array("q", lengths),
    )


class Scheduler:
    def __init__(self, tp_rank=0, disaggregation_mode="NULL"):
        self.ps = SimpleNamespace(
            dp_rank=None,
            pp_rank=0,
            tp_size=2,
            tp_rank=tp_rank,
            attn_tp_rank=tp_rank,
            attn_cp_rank=0,
        )
        self.disaggregation_mode = SimpleNamespace(name=disaggregation_mode)
        self.tp_worker = SimpleNamespace(model_runner=ModelRunner())
        hf_config = SimpleNamespace(
            to_json_string=lambda use_diff: json.dumps({"model_type": "llama"})
        )
        self.model_config = SimpleNamespace(hf_config=hf_config)
        self.pool_stats_observer = SimpleNamespace(get_pool_stats=self.get_pool_stats)
        self.server_args = self.tree_cache = self.chunked_req = self.last_batch = None
        self.page_size, self._engine_paused = 1, False
        self.waiting_queue, self.running = [], []

    def get_pool_stats(self):
        used = sum(req.kv_committed_len for req in self.running if not req.finished_reason)
        return SimpleNamespace(
            full_num_used=used, full_available_size=POOL_TOKENS - used, full_evictable_size=0
        )

    def _add_request_to_queue(self, req, is_retracted=False):
        self.waiting_queue.append(req)

    def get_next_batch_to_run(self):
        adder = PrefillAdder()
        while self.waiting_queue:
            if adder.add_one_req(self.waiting_queue[0], False) is AddReqResult.NO_TOKEN:
                break
            self.waiting_queue.pop(0)
        self.running = [req for req in self.running if not req.finished_reason]
        running_batch = create_batch(self.running[:], ForwardMode.DECODE)
        self.running += adder.can_run_list
        batch = create_batch(adder.can_run_list, ForwardMode.EXTEND)
        batch = next((candidate for candidate in (batch, running_batch) if candidate.reqs), None)
        for req in batch.reqs if batch else ():
            req.kv_committed_len = len(req.origin_input_ids) + len(req.output_ids)
        return SimpleNamespace(batch_to_run=batch, running_batch=running_batch)

    def process_batch_result(self, batch, result):
        for req in batch.reqs:
            req.output_ids.append(0)
            if len(req.output_ids) == req.sampling_params.max_new_tokens:
                req.finished_reason = "length"

    def pause_generation(self, recv_req):
        self._engine_paused = True

    def continue_generation(self, recv_req):
        self._engine_paused = False

    def run_steps(self, step_count=1):
        for _ in range(step_count):
            if batch := self.get_next_batch_to_run().batch_to_run:
                self.tp_worker.model_runner.forward(batch)
                self.process_batch_result(batch, None)
