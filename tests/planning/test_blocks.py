"""How a matrix product is cut into tasks, on every shape of register tile."""

from hypothesis import given, settings
from hypothesis import strategies as st

from calrt_async.kernels.table import SCRATCH_BYTES
from calrt_async.kernels.target import Target
from calrt_async.planning.lowering.gemm import choose_blocks

AVX512, AVX2, NEON, SSE = (
    Target("", "", "", lanes=lanes, tile_rows=rows, tile_vectors=vectors)
    for lanes, rows, vectors in [(16, 6, 4), (8, 6, 2), (4, 5, 4), (4, 4, 2)]
)
CPUS = st.sampled_from([AVX512, AVX2, NEON, SSE])
EXTENTS = st.integers(1, 100) | st.integers(1, 5_000) | st.integers(1, 200_000)
TASKS = st.integers(1, 512)
thorough = settings(max_examples=300)


def blocks_for(rows, depth, columns, tasks, cpu):
    b_bytes = 4 * depth * cpu.padded(columns)
    return choose_blocks(rows, columns, tap_bytes=4 * depth, b_bytes=b_bytes, tasks=tasks, cpu=cpu)


def block_count(rows, columns, blocks):
    return len(range(0, rows, blocks.rows)) * len(range(0, columns, blocks.columns))


@thorough
@given(EXTENTS, EXTENTS, EXTENTS, TASKS, CPUS)
def test_blocks_are_whole_tiles_and_no_larger_than_the_matrix(rows, depth, columns, tasks, cpu):
    blocks = blocks_for(rows, depth, columns, tasks, cpu)
    assert blocks.rows in range(cpu.tile_rows, rows + cpu.tile_rows, cpu.tile_rows)
    assert blocks.columns in range(cpu.panel, columns + cpu.panel, cpu.panel)


@thorough
@given(EXTENTS, EXTENTS, EXTENTS, TASKS, CPUS)
def test_a_block_fits_the_scratch_memory(rows, depth, columns, tasks, cpu):
    blocks = blocks_for(rows, depth, columns, tasks, cpu)
    offsets, sums, addresses_and_row_sums = 4 * cpu.panel, 4 * cpu.panel, 16
    assert offsets + blocks.rows * (sums + addresses_and_row_sums) <= SCRATCH_BYTES


@thorough
@given(st.integers(1, 64), EXTENTS, EXTENTS, CPUS)
def test_one_task_takes_a_few_rows_whole(rows, depth, columns, cpu):
    assert block_count(rows, columns, blocks_for(rows, depth, columns, 1, cpu)) == 1


@thorough
@given(st.integers(1024, 200_000), EXTENTS, st.integers(4096, 200_000), st.integers(1, 32), CPUS)
def test_a_large_product_has_work_for_most_tasks(rows, depth, columns, tasks, cpu):
    assert 2 * block_count(rows, columns, blocks_for(rows, depth, columns, tasks, cpu)) >= tasks


@given(CPUS)
def test_threads_divide_the_larger_operand(cpu):
    wide, tall = blocks_for(24, 1024, 4096, 8, cpu), blocks_for(4800, 64, 64, 8, cpu)
    assert wide.columns_outermost
    assert (wide.rows >= 24, wide.columns) == (True, 4096 // 8)
    assert not tall.columns_outermost
    assert (tall.rows, tall.columns) == (4800 // 8, 64)
