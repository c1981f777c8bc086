"""Attention against the float64 reference. Every cache slot that is not attended to holds NaN."""

from dataclasses import replace

import pytest
import torch

from stallscope.harness.engine.faults.kernel import compute_wrapped_offset
from stallscope.kernels.interface import KernelComponents
from stallscope.kernels.spec import PagedBatch
from stallscope.kernels.tiles import (
    SHARED_MEMORY,
    Gpu,
    HeadShape,
    TwoPassTiles,
    choose_tiles,
)

PREFILL_LENGTHS = [(131, 131), (1, 77), (33, 300), (63, 64)]
DECODE_LENGTHS = [(1, 1), (1, 1100), (1, 257)]
LATENT = {"head_dim": 576, "value_dim": 512, "is_latent": True, "kv_head_count": 1}
HEAD_512 = {"head_dim": 512, "head_count": 8, "kv_head_count": 1}
GEMMA_GLOBAL = {"head_dim": 512, "head_count": 32, "kv_head_count": 4}
ALL_OPTIONS = {"window": 200, "softcap": 5.0, "has_sinks": True, "dtype": torch.float16}
FEATURES = {
    "group of one": {"head_count": 2, "kv_head_count": 2},
    "group of three": {"head_count": 6, "kv_head_count": 2},
    "head 32": {"head_dim": 32},
    "head 64": {"head_dim": 64},
    "head 64, group of five": {"head_dim": 64, "head_count": 10, "page_size": 64} | ALL_OPTIONS,
    "head 96": {"head_dim": 96},
    "head 120": {"head_dim": 120},
    "head 128, page 32": {"page_size": 32},
    "head 256, sliding": {"head_dim": 256, "window": 100},
    "head 256, page 128": {"head_dim": 256, "page_size": 128, "kv_head_count": 1, "head_count": 2},
    "head 384": HEAD_512 | {"head_dim": 384, "head_count": 2},
    "head 512": HEAD_512,
    "head 512, all options": HEAD_512 | ALL_OPTIONS | {"head_count": 2},
    "head 512, page 64, all options": HEAD_512 | ALL_OPTIONS | {"head_count": 2, "page_size": 64},
    "head 512, page 24": HEAD_512 | {"head_count": 3, "page_size": 24},
    "window of one": {"window": 1},
    "window of one page": {"window": 64, "page_size": 64},
    "window of one tile": {"window": 128, "page_size": 64},
    "softcap": {"softcap": 3.0},
    "sinks": {"has_sinks": True, "window": 17},
    "fp16": {"dtype": torch.float16, "page_size": 128},
    "page 1": {"page_size": 1, "head_dim": 64},
    "page 544": {"page_size": 544},
    "V smaller than K": {"head_dim": 192, "value_dim": 128},
    "V larger than K": {"head_dim": 32, "value_dim": 96},
    "chunk of one tile": {"chunk_size": 128},
    "chunk smaller than a tile": {"chunk_size": 24, "head_dim": 64},
    "latent": LATENT | {"head_count": 3},
    "latent, all options": LATENT | ALL_OPTIONS | {"head_count": 2, "page_size": 64},
    "latent, V not a power of two": LATENT | {"head_dim": 112, "value_dim": 96},
}


@pytest.mark.parametrize("lengths", [PREFILL_LENGTHS, DECODE_LENGTHS], ids=["prefill", "decode"])
@pytest.mark.parametrize("feature", FEATURES)
def test_output_matches_reference(implementation, feature, lengths):
    problem = implementation.create_problem(lengths, **FEATURES[feature])
    implementation.assert_matches_reference(problem)


@pytest.mark.parametrize("mask", [{}, {"window": 5}, {"window": 150}, {"chunk_size": 192}], ids=str)
def test_bidirectional_output_matches_reference(implementation, mask):
    problem = implementation.create_problem([(385, 385), (128, 128), (1, 1)], causal=False, **mask)
    implementation.assert_matches_reference(problem)


@pytest.mark.parametrize("lengths", [[(3, 70)], [(1, 600), (1, 3)]], ids=["prefill", "decode"])
def test_latent_attention_with_128_query_heads(implementation, lengths):
    if implementation.is_interpreted:
        lengths = lengths[-1:]
    problem = implementation.create_problem(lengths, head_count=128, **LATENT)
    implementation.assert_matches_reference(problem)


@pytest.mark.gpu
def test_latent_decode_with_more_sequences_than_multiprocessors(gpu_implementation):
    lengths = [(1, kv_len) for kv_len in range(1, 300, 2)]
    problem = gpu_implementation.create_problem(lengths, head_count=128, **LATENT)
    gpu_implementation.assert_matches_reference(problem)


@pytest.mark.parametrize(("head_dim", "kv_len"), [(128, 33_001), (512, 4_097), (512, 6_200)])
def test_short_prefill_after_long_context(implementation, head_dim, kv_len):
    """33,001 keys need a second beacon mark."""
    problem = implementation.create_problem([(9, kv_len)], **HEAD_512 | {"head_dim": head_dim})
    implementation.assert_matches_reference(problem)


@pytest.mark.gpu
@pytest.mark.parametrize("pass_count", [2, 3])
def test_even_and_odd_accumulator_swap_counts(gpu_implementation, pass_count):
    tiles = choose_tiles(HeadShape(512, 512), Gpu(90, SHARED_MEMORY[90]), False)
    kv_len = (pass_count - 1) * tiles.tiles_per_pass * tiles.key_count + 300
    problem = gpu_implementation.create_problem([(9, kv_len)], **HEAD_512)
    gpu_implementation.assert_matches_reference(problem)


@pytest.mark.parametrize("implementation", ["portable"], indirect=True)
@pytest.mark.parametrize("scale_factor", [1, 8])
def test_two_pass_kernel_carries_accumulators_between_passes(implementation, scale_factor):
    """1,300 keys are three passes. At the larger scale, rows are rescaled in each of them."""

    def choose_short_passes(shape, gpu, is_decode):
        return TwoPassTiles(128, 256, 256, 8, 2, 8, tiles_per_pass=2)

    problem = implementation.create_problem([(9, 1300)], **HEAD_512)
    problem.spec = replace(problem.spec, scale=scale_factor * problem.spec.scale)
    backend = implementation.create_backend(KernelComponents(choose_short_passes))
    implementation.assert_matches_reference(problem, problem.run_attention(backend))
    assert backend.get_attention_kernel_names() == ["two_pass_paged_attention"]


@pytest.mark.parametrize(
    "options",
    [{}, HEAD_512, HEAD_512 | {"page_size": 64}, LATENT | {"head_count": 3}],
    ids=["128", "512", "512, page 64", "latent"],
)
def test_row_maximum_that_grows_in_late_tiles(implementation, options):
    """With a `rescale_threshold`, a kernel rescales only when a maximum grows by more than it."""
    problem = implementation.create_problem([(9, 1000)], **options)
    problem.spec = replace(problem.spec, scale=8 * problem.spec.scale)
    implementation.assert_matches_reference(problem)


@pytest.mark.parametrize(
    ("field", "value"), [("window", 40), ("chunk_size", 40)], ids=["window", "chunk_size"]
)
def test_reference_check_detects_off_by_one_mask(implementation, field, value):
    problem = implementation.create_problem([(131, 131)], **{field: value})
    off_by_one = replace(problem, spec=replace(problem.spec, **{field: value - 1}))
    errors = problem.compute_errors(off_by_one.run_attention(implementation.create_backend()))
    assert 0.1 < errors.max() < torch.inf


def test_reference_check_detects_read_of_unused_slot(implementation):
    problem = implementation.create_problem([(3, 70)])
    overrun = replace(problem, batch=PagedBatch.build([3], [71], problem.batch.block_table))
    errors = problem.compute_errors(overrun.run_attention(implementation.create_backend()))
    assert errors.max() == torch.inf


@pytest.mark.parametrize(
    ("options", "portable_kernel", "hopper_kernel"),
    [
        ({}, "paged_attention", "hopper_paged_attention"),
        (LATENT | {"head_count": 3}, "paged_attention", "hopper_latent_attention"),
        ({"page_size": 1, "head_dim": 128}, "paged_attention", "paged_attention"),
    ],
)
def test_backend_names_launched_attention_kernels(
    implementation, options, portable_kernel, hopper_kernel
):
    backend = implementation.create_backend()
    assert backend.get_attention_kernel_names() == []
    implementation.create_problem([(9, 9)], **options).run_attention(backend)
    expected = {
        "cpu": "cpu_paged_attention",
        "portable": portable_kernel,
        "hopper": hopper_kernel,
    }
    assert backend.get_attention_kernel_names() == [expected[implementation.name]]


def test_unaligned_block_table_is_rejected(implementation):
    problem = implementation.create_problem([(40, 40)])
    problem.batch = replace(problem.batch, block_table=problem.batch.block_table[:, :3])
    with pytest.raises(ValueError, match="multiple of 8"):
        problem.run_attention(implementation.create_backend())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head_dim": 64},
        {"head_dim": 256},
        {"head_dim": 512},
        {"head_dim": 512, "page_size": 64},
        LATENT,
        {"window": 300},
        {"head_dim": 256, "window": 300},
    ],
    ids=["128", "64", "256", "512", "512, page 64", "latent", "128, sliding", "256, sliding"],
)
def test_output_is_deterministic_over_many_waves(gpu_implementation, options):
    problem = gpu_implementation.create_problem([(2500, 5003)], head_count=16, **options)
    backend = gpu_implementation.create_backend()
    first_output = problem.run_attention(backend)
    gpu_implementation.assert_matches_reference(problem, first_output)
    assert all(torch.equal(problem.run_attention(backend), first_output) for _ in range(10))


@pytest.mark.gpu
def test_cache_offsets_beyond_int32(gpu_implementation):
    problem = gpu_implementation.create_problem([(100, 300)], **GEMMA_GLOBAL)
    padding_page_count = 2**31 // problem.k_cache[0].numel()
    padding = problem.k_cache.new_empty(padding_page_count, *problem.k_cache.shape[1:])
    problem.k_cache = torch.cat((padding, problem.k_cache))
    problem.v_cache = torch.cat((padding, problem.v_cache))
    problem.batch.block_table.add_(padding_page_count)
    gpu_implementation.assert_matches_reference(problem)


@pytest.mark.gpu
def test_query_offsets_beyond_int32(gpu_implementation):
    """All sequences share one set of keys, and only the last has non-zero queries."""
    problem = gpu_implementation.create_problem([(128, 128)], **GEMMA_GLOBAL)
    sequence_count = 2**31 // problem.q.numel() + 1
    table = problem.batch.block_table.repeat(sequence_count, 1)
    q = problem.q.new_zeros(128 * sequence_count, 32, 512)
    q[-128:] = problem.q
    batch = PagedBatch.build([128] * sequence_count, [128] * sequence_count, table)
    large_problem = replace(problem, q=q, batch=batch)
    out = large_problem.run_attention(gpu_implementation.create_backend())
    gpu_implementation.assert_matches_reference(problem, out[-128:])
    faulty_backend = gpu_implementation.create_backend(
        KernelComponents(compute_query_offset=compute_wrapped_offset)
    )
    assert problem.compute_errors(large_problem.run_attention(faulty_backend)[-128:]).max() > 0.5
