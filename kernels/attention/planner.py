"""Translates each kernel operation into Triton launches."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from stallscope.kernels.attention.gluon_support import has_multicast, is_verified_triton_version
from stallscope.kernels.attention.launch import Launch
from stallscope.kernels.attention.triton_portable import merge_splits, paged_attention
from stallscope.kernels.attention.triton_rope import norm_rope_write
from stallscope.kernels.attention.triton_tile import KernelConfig
from stallscope.kernels.attention.triton_two_pass import two_pass_paged_attention
from stallscope.kernels.interface import Backend, KernelComponents
from stallscope.kernels.spec import (
    NORM_EPSILON,
    AttentionSpec,
    PagedBatch,
    Projection,
    is_latent_cache,
    validate_block_table,
)
from stallscope.kernels.tiles import (
    HOPPER_PAGE_ALIGNMENT,
    LOCK_WORDS,
    MAX_SPLITS,
    AnyHopperTiles,
    Gpu,
    HeadShape,
    HopperClusterTiles,
    HopperLatentTiles,
    HopperTiles,
    SpillingTiles,
    Tiles,
    TwoPassTiles,
    choose_cluster_tiles,
    choose_portable_tiles,
    choose_split_count,
    get_padded_width,
)

_L2_CACHE_BUDGET_BYTES = 32 * 2**20
# Registers per thread at the launch, by consumer warp groups. The producers form one more group.
_LAUNCH_REGISTERS = {2: 168, 3: 128}
_MERGE_WIDTH = 32
# Each program writes its beacon slot across the PCIe bus, which limits a short kernel's grid.
_MERGE_PROGRAMS_PER_MULTIPROCESSOR = 4
_WRITE_ROWS_PER_PROGRAM = 256
_WRITE_VALUES_PER_TILE = 8192
_WRITE_WARP_COUNT = 16


class _HopperKernels(NamedTuple):
    by_tile_type: dict[type[Tiles], Any]
    get_cache_descriptor: Callable[[torch.Tensor, int], Any]


@cache
def _import_hopper_kernels() -> _HopperKernels:
    # The import is lazy because it can fail on a Triton version that has not been verified.
    from stallscope.kernels.attention.triton_hopper import hopper_paged_attention
    from stallscope.kernels.attention.triton_hopper_cluster import cluster_paged_attention
    from stallscope.kernels.attention.triton_hopper_latent import hopper_latent_attention
    from stallscope.kernels.attention.triton_ring import get_cache_descriptor

    kernels: dict[type[Tiles], Any] = {
        HopperTiles: hopper_paged_attention,
        HopperClusterTiles: cluster_paged_attention,
        HopperLatentTiles: hopper_latent_attention,
    }
    # Triton 3.6's disk cache keys depend on the order in which kernels are first hashed.
    hash((paged_attention, two_pass_paged_attention, *kernels.values()))
    return _HopperKernels(kernels, get_cache_descriptor)


def _should_interleave_heads(config: KernelConfig, batch: PagedBatch) -> bool:
    """Interleaved heads start all long programs early, but need more of the L2 cache."""
    if config.window_left is not None:
        # All programs are about equally long.
        return False
    key_count = min(batch.kv_lens[0], config.chunk_size or batch.kv_lens[0])
    key_bytes = 2 * config.kv_head_count * (config.shape.head_dim + config.shape.value_dim)
    return len(batch.kv_lens) > 1 or key_count * key_bytes <= _L2_CACHE_BUDGET_BYTES


class TritonPlanner(Backend):
    """Passes each launch to `submit_launch`. Planning must be fast: a short kernel takes 30 µs."""

    def __init__(self, gpu: Gpu, components: KernelComponents) -> None:
        self.gpu = gpu
        self._components = components
        self._configs: dict[tuple[Any, ...], KernelConfig] = {}
        self._spill_workspaces: dict[SpillingTiles, torch.Tensor] = {}
        self._attention_kernel_names: set[str] = set()

    @abstractmethod
    def submit_launch(self, launch: Launch) -> None: ...

    def supports_gluon(self) -> bool:
        """Returns whether the Hopper kernels can be used with the installed Triton."""
        return is_verified_triton_version()

    def get_attention_kernel_names(self) -> list[str]:
        return sorted(self._attention_kernel_names)

    def write_cache(
        self,
        source: torch.Tensor,
        destination: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        projection: Projection,
    ) -> None:
        token_count, head_count, dim = source.shape
        norm_weight, frequencies = projection.norm_weight, projection.frequencies
        pair_count = dim // 2 if frequencies is None else frequencies.numel()
        tensors = {
            "source": source,
            "destination": destination,
            "slots": slots,
            "positions": positions,
            "norm_weight": norm_weight,
            "frequencies": frequencies,
        }
        constants = {
            "HEAD_COUNT": head_count,
            "DIM": dim,
            "NORM_DIM": 0 if norm_weight is None else norm_weight.numel(),
            "PAIR_COUNT": pair_count,
            "PAIR_WIDTH": get_padded_width(pair_count),
            "PREFIX_WIDTH": get_padded_width(dim - 2 * pair_count),
            "ROWS_PER_TILE": _WRITE_VALUES_PER_TILE // get_padded_width(dim),
            "ROWS_PER_PROGRAM": _WRITE_ROWS_PER_PROGRAM,
            "EPSILON": NORM_EPSILON,
        }
        program_count = -(-token_count * head_count // _WRITE_ROWS_PER_PROGRAM)
        values, options = {"token_count": token_count}, {"num_warps": _WRITE_WARP_COUNT}
        self.submit_launch(
            Launch(norm_rope_write, program_count, tensors, values, constants, options)
        )

    def compute_attention(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        out: torch.Tensor,
        batch: PagedBatch,
        spec: AttentionSpec,
    ) -> None:
        is_decode = max(batch.query_lens) == 1
        config = self._get_config(q, k_cache, v_cache, spec, is_decode)
        validate_block_table(batch, config.page_size)
        tiles, token_count, sequence_count = config.tiles, q.shape[0], len(batch.query_lens)
        # An upper bound that needs no pass over the sequences. Surplus programs exit at once.
        tile_count = -(-token_count * config.group_size // tiles.row_count) + sequence_count - 1
        wait = self._components.get_tile_wait(spec, batch)
        launch = Launch(
            paged_attention,
            tile_count * config.kv_head_count,
            {
                "q": q,
                "out": out,
                "query_starts": batch.query_starts,
                "kv_lens": batch.kv_lens_on_device,
                "block_table": batch.block_table,
                "sinks": spec.sinks,
                "wait_state": wait.create_state(token_count, q.device) if wait else None,
            },
            {
                "sequence_count": sequence_count,
                "tile_count": tile_count,
                "table_width": batch.block_table.shape[1],
                "scale": float(spec.scale),
            },
            {
                "CONFIG": config,
                "QUERY_OFFSET": self._components.compute_query_offset,
                "WAIT": wait and wait.wait_on_gpu,
            },
            {"num_warps": tiles.warp_count},
            tiles.key_count,
        )
        self._select_kernel(launch, config, k_cache, v_cache)
        if isinstance(tiles, HopperTiles | HopperClusterTiles):
            launch.values["interleave_heads"] = int(_should_interleave_heads(config, batch))
        self._attention_kernel_names.add(launch.name)
        if is_decode:
            max_kv_len = max(batch.kv_lens)
            key_count = min(max_kv_len, spec.window or max_kv_len, spec.chunk_size or max_kv_len)
            self._submit_decode(launch, config, key_count, out)
        else:
            self.submit_launch(launch)

    def _get_config(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        spec: AttentionSpec,
        is_decode: bool,
    ) -> KernelConfig:
        _, head_count, head_dim = q.shape
        _, page_size, kv_head_count, value_dim = v_cache.shape
        dimensions = head_dim, value_dim, is_latent_cache(k_cache, v_cache)
        mask_options = spec.window_left, spec.window_right, spec.chunk_size, spec.softcap
        key = head_count, kv_head_count, page_size, dimensions, mask_options, is_decode
        if key not in self._configs:
            shape = HeadShape(*dimensions)
            tiles = self._choose_tiles(shape, page_size, is_decode)
            group_size = head_count // kv_head_count
            self._configs[key] = KernelConfig(
                head_count, kv_head_count, group_size, shape, page_size, *mask_options, tiles
            )
        return self._configs[key]

    def _choose_tiles(self, shape: HeadShape, page_size: int, is_decode: bool) -> Tiles:
        tiles = self._components.choose_tiles(shape, self.gpu, is_decode)
        if not isinstance(tiles, AnyHopperTiles):
            return tiles
        if page_size % HOPPER_PAGE_ALIGNMENT or not self.supports_gluon():
            return choose_portable_tiles(shape, self.gpu, is_decode)
        cluster_tiles = choose_cluster_tiles(shape, page_size) if has_multicast() else None
        return cluster_tiles or tiles

    def _select_kernel(
        self, launch: Launch, config: KernelConfig, k_cache: torch.Tensor, v_cache: torch.Tensor
    ) -> None:
        """Sets the kernel of `launch` from `config.tiles`, and adds that kernel's arguments."""
        tiles = config.tiles
        if isinstance(tiles, SpillingTiles):
            launch.constants["SPILL_ROW_COUNT"] = self.gpu.multiprocessor_count
            spills = config.value_part_count > 1
            launch.tensors["spill"] = self._get_spill_workspace(tiles, k_cache) if spills else None
        elif not isinstance(tiles, HopperClusterTiles):
            launch.tensors["log_sums"] = None
            launch.values["split_count"] = 1

        if isinstance(tiles, AnyHopperTiles):
            hopper = _import_hopper_kernels()
            cta_count = tiles.cta_count if isinstance(tiles, HopperClusterTiles) else 1
            launch.kernel = hopper.by_tile_type[type(tiles)]
            launch.options["maxnreg"] = _LAUNCH_REGISTERS[tiles.consumer_count]
            launch.options["num_ctas"] = cta_count
            launch.values["k_cache"] = hopper.get_cache_descriptor(k_cache, cta_count)
            if not isinstance(tiles, HopperLatentTiles):
                launch.values["v_cache"] = hopper.get_cache_descriptor(v_cache, cta_count)
            return
        launch.tensors |= {"k_cache": k_cache, "v_cache": v_cache}
        launch.options["num_stages"] = tiles.stage_count
        if isinstance(tiles, TwoPassTiles):
            launch.kernel = two_pass_paged_attention
        else:
            launch.program_count *= config.value_part_count

    def _get_spill_workspace(self, tiles: SpillingTiles, cache: torch.Tensor) -> torch.Tensor:
        """Returns the workspace of triton_workspace.py, on the device of `cache`."""
        if tiles not in self._spill_workspaces:
            size = (self.gpu.multiprocessor_count, LOCK_WORDS + tiles.spill_words)
            workspace = cache.new_empty(size, dtype=torch.int32)
            workspace[:, :LOCK_WORDS] = 0
            self._spill_workspaces[tiles] = workspace
        return self._spill_workspaces[tiles]

    def _submit_decode(
        self,
        launch: Launch,
        config: KernelConfig,
        key_count: int,
        out: torch.Tensor,
    ) -> None:
        """Submits `launch` with each sequence's keys split among programs, then the merge."""
        sequence_count, head_count, value_dim = out.shape
        tiles_per_sequence = -(-config.group_size // config.tiles.row_count)
        active_count = sequence_count * tiles_per_sequence * config.kv_head_count
        resident_count = config.tiles.programs_per_multiprocessor * self.gpu.multiprocessor_count
        if isinstance(config.tiles, HopperLatentTiles) and 2 * active_count > resident_count:
            # There is one split at any length, so the prefill variant needs no merge.
            self.submit_launch(launch)
            return
        split_count = choose_split_count(active_count, key_count, resident_count)
        row_count = sequence_count * head_count
        partials = out.new_empty((row_count, split_count, value_dim), dtype=torch.float32)
        log_sums = out.new_empty((row_count, split_count), dtype=torch.float32)
        launch.program_count *= split_count
        launch.tensors |= {"out": partials, "log_sums": log_sums}
        launch.values["split_count"] = split_count
        self.submit_launch(launch)

        max_program_count = _MERGE_PROGRAMS_PER_MULTIPROCESSOR * self.gpu.multiprocessor_count
        part_count = max(min(-(-value_dim // _MERGE_WIDTH), max_program_count // row_count), 1)
        self.submit_launch(
            Launch(
                merge_splits,
                row_count * part_count,
                {"partials": partials, "log_sums": log_sums, "out": out},
                {"split_count": split_count, "part_count": part_count},
                {
                    "HEAD_COUNT": head_count,
                    "VALUE_DIM": value_dim,
                    "MAX_SPLITS": MAX_SPLITS,
                    "WIDTH": _MERGE_WIDTH,
                },
            )
        )
