"""Spills a warp group's matrix registers to global memory. Each thread reloads what it stored."""

# Gluon supports only concatenation for building a tuple.
# ruff: noqa: RUF005
# mypy: allow-untyped-decorators, disable-error-code=assignment

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Spilled values would otherwise evict the keys, which all programs share, from the L2 cache.
_EVICTION_POLICY = gl.constexpr("evict_first")


@gluon.jit
def _compute_coalesced_pointers(buffer: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Returns `COUNT` pointers, in lines in which each thread has 16 consecutive bytes."""
    VECTOR_SIZE: gl.constexpr = 128 // buffer.dtype.element_ty.primitive_bitwidth
    LINE_SIZE: gl.constexpr = 128 * VECTOR_SIZE
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR_SIZE], [1, 32], [1, 4], [1, 0])
    first_line = gl.multiple_of(buffer, 16) + gl.arange(0, LINE_SIZE, gl.SliceLayout(0, LAYOUT))
    lines = gl.arange(0, COUNT // LINE_SIZE, gl.SliceLayout(1, LAYOUT))
    return first_line[None, :] + LINE_SIZE * lines[:, None]


@gluon.jit
def spill_matrix(buffer: gl.tensor, matrix: gl.tensor) -> None:
    """Stores `matrix` [64, columns] in register order, so that no value moves between threads."""
    VALUES_PER_WORD: gl.constexpr = 32 // matrix.dtype.primitive_bitwidth
    VECTOR_COUNT: gl.constexpr = matrix.shape[1] // (8 * VALUES_PER_WORD)
    # Rows factor as (warp, register, lane), and columns as (register, register, lane, register).
    factored = matrix.reshape([4, 2, 8, VECTOR_COUNT, VALUES_PER_WORD, 4, 2])
    pointers = _compute_coalesced_pointers(buffer, matrix.numel)
    lines = factored.permute([3, 0, 2, 5, 4, 1, 6]).reshape(pointers.shape)
    lines = gl.convert_layout(lines, pointers.type.layout, assert_trivial=True)
    gl.store(pointers, lines, eviction_policy=_EVICTION_POLICY)


@gluon.jit
def reload_matrix(
    buffer: gl.tensor,
    COLUMN_COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
    is_spilled: gl.tensor = None,
) -> gl.tensor:
    """Returns the matrix that `spill_matrix` stored, or zeros if `is_spilled` is false."""
    VALUES_PER_WORD: gl.constexpr = 32 // buffer.dtype.element_ty.primitive_bitwidth
    VECTOR_COUNT: gl.constexpr = COLUMN_COUNT // (8 * VALUES_PER_WORD)
    lines = gl.load(
        _compute_coalesced_pointers(buffer, 64 * COLUMN_COUNT),
        is_spilled,
        None if is_spilled is None else 0.0,
        eviction_policy=_EVICTION_POLICY,
    )
    factored = lines.reshape([VECTOR_COUNT, 4, 8, 4, VALUES_PER_WORD, 2, 2])
    matrix = factored.permute([1, 5, 2, 0, 4, 3, 6]).reshape([64, COLUMN_COUNT])
    return gl.convert_layout(matrix, LAYOUT, assert_trivial=True)


@gluon.jit
def spill_matrices(buffer: gl.tensor, matrices: gl.tuple) -> None:
    for index in gl.static_range(len(matrices)):
        spill_matrix(buffer + index * matrices[0].numel, matrices[index])


@gluon.jit
def reload_matrices(buffer: gl.tensor, templates: gl.tuple, is_spilled: gl.tensor) -> gl.tuple:
    """Returns what `spill_matrices` stored, with the shapes and layouts of `templates`."""
    COLUMN_COUNT: gl.constexpr = templates[0].shape[1]
    LAYOUT: gl.constexpr = templates[0].type.layout
    matrices = ()
    for index in gl.static_range(len(templates)):
        source = buffer + index * templates[0].numel
        matrices = matrices + (reload_matrix(source, COLUMN_COUNT, LAYOUT, is_spilled),)
    return matrices
