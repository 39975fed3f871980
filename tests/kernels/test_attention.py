"""The attention kernel on tensors and on pages, against plain numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from calrt_async.compiler.attention_ops import Append, Attend, AttendPages
from calrt_async.errors import CalrtError, InputError
from calrt_async.kernels.pages import MaskRecord, Part, RowRecord
from tests.support.attention import LOWEST, Pages, attention, program_of, run_call
from tests.support.closeness import assert_close
from tests.support.engine import assert_plan_is_as_if_walked, random, run_guarded, run_traced
from tests.support.models import parse_model

F = np.float32
DEPTHS = st.sampled_from([1, 5, 16, 24, 64, 80])
DTYPES = st.sampled_from([np.float32, np.float16])
QUERIES = st.sampled_from([1, 1, 1, 2, 3, 9, 17, 43, 65, 70])
OPS = st.builds(
    Attend,
    scale=st.sampled_from([None, -0.2]),
    softcap=st.sampled_from([0.0, 1.5]),
    causal=st.booleans(),
    window=st.sampled_from([0, 0, 1, 20, 100]),
    zero_masked_rows=st.booleans(),
)


def tensors(rows, heads, groups, queries, keys, depth=16, value_depth=16, dtype=F):
    k = random(rows, groups, keys, depth, dtype=dtype, seed=1)
    v = random(rows, groups, keys, value_depth, dtype=dtype, seed=2)
    return random(rows, heads, queries, depth), k, v


def band_mask(shape, hidden, seed):
    """Each line shows one stretch of keys, which may be empty."""
    ends = np.sort(np.random.default_rng(seed).integers(0, shape[-1] + 1, (2, *shape[:-1], 1)), 0)
    keys = np.arange(shape[-1])
    return np.where((ends[0] <= keys) & (keys < ends[1]), random(*shape) * (seed % 2), F(hidden))


@settings(max_examples=120)
@given(OPS, st.sampled_from([1, 3]), QUERIES, DEPTHS, DEPTHS, DTYPES, st.data())
def test_every_option(op, sharers, queries, depth, value_depth, dtype, data):
    keys = data.draw(st.sampled_from([0, 1, 7, 64, 65, 150, 600]))
    q, k, v = tensors(2, 2 * sharers, 2, queries, keys, depth, value_depth, dtype)
    mask = lengths = fresh = sinks = None
    if data.draw(st.booleans()):
        shape = [data.draw(st.sampled_from([1, n])) for n in (*q.shape[:3], keys)]
        hidden = data.draw(st.sampled_from([LOWEST, -np.inf]))
        mask = band_mask(shape, hidden, data.draw(st.integers(0, 9)))
    if data.draw(st.booleans()):
        lengths = np.array([data.draw(st.integers(0, keys)) for _ in range(2)], np.int32)
        for row, length in enumerate(lengths):
            k[row, :, length:] = v[row, :, length:] = np.nan
    if data.draw(st.booleans()):
        fresh = k
    if data.draw(st.booleans()):
        sinks = random(2 * sharers)
    inputs = (q, k, v, mask, lengths, fresh, sinks)
    assert_close(run_call(op, *inputs), attention(op, *inputs))


@pytest.mark.parametrize("queries", [1, 20])
def test_more_keys_than_scratch_memory_holds(queries):
    inputs, op = tensors(1, 2, 1, queries, 20_000, 64, 64), Attend(causal=True)
    assert_close(run_call(op, *inputs), attention(op, *inputs))


@pytest.mark.parametrize("queries", [1, 2, 70])
def test_the_deepest_heads_fit_in_scratch_memory(queries):
    inputs = tensors(1, 64 if queries == 1 else 1, 1, queries, 130, 2048, 2048, np.float16)
    assert_close(run_call(Attend(), *inputs), attention(Attend(), *inputs))


@pytest.mark.parametrize(("length", "depth"), [(17, 80), (130, 24), (100, 64), (1000, 5)])
def test_heads_that_lie_side_by_side_in_one_tensor(length, depth):
    text = f"""g (float[3,{length},2,{depth}] x) => (float[1,2,{length},{depth}] y) {{
        heads = Transpose<perm=[0,2,1,3]>(x)  q, k, v = Split<num_outputs=3>(heads)
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }}"""
    x = random(3, length, 2, depth) / 2
    (y,), kinds = run_traced(parse_model(text), {"x": x})
    assert "attention" in kinds
    assert_close(y, attention(Attend(scale=1.0), *np.split(x.transpose(0, 2, 1, 3), 3)))


def test_every_half_is_widened_exactly():
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 1, 1, 1024)
    ones = np.ones((64, 1, 1, 1), F)
    assert_array_equal(run_call(Attend(), ones, ones.astype(np.float16), v), v.astype(F))


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_a_row_has_the_same_bits_alone_and_in_company(queries):
    q, k, v = tensors(24, 3, 1, queries, 1100, 64, 64)
    op, lengths = Attend(causal=True), np.linspace(queries, 1100, 24).astype(np.int32)
    together = run_call(op, q, k, v, None, lengths)
    for row in (1, 7, 23):
        own = [x[row : row + 1, :, : lengths[row]] for x in (k, v)]
        assert_array_equal(run_call(op, q[row : row + 1], *own)[0], together[row])


@pytest.mark.parametrize("queries", [2, 100])
@pytest.mark.parametrize("spoilt", [1, 2])
def test_a_nan_reaches_only_the_queries_that_see_it(queries, spoilt):
    inputs, op = tensors(1, 2, 1, queries, queries), Attend(causal=True, window=10)
    inputs[spoilt][0, 0, queries // 2, 3] = np.nan
    y = run_call(op, *inputs)
    assert np.isnan(y[0, 0, queries // 2, 3])
    assert_close(y, attention(op, *inputs))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("lines", ["shared", "own"])
def test_blocks_and_their_ends_that_the_mask_hides_are_not_read(queries, lines):
    q, k, v = tensors(1, 1, 1, queries, 256)
    mask = np.repeat(F([LOWEST, 0, -np.inf, 0, LOWEST]), [64, 37, 91, 1, 63])
    expected = attention(Attend(), q, k, v, mask)
    k[:, :, mask < 0] = v[:, :, mask < 0] = np.nan
    given = mask if lines == "shared" else np.tile(mask, (queries, 1))
    assert_close(run_call(Attend(), q, k, v, given), expected)


@pytest.mark.parametrize("length", [-1, 6, 2**31 - 1])
def test_a_length_out_of_range_is_refused(length):
    (q, k, v), lengths = tensors(2, 1, 1, 1, 5), np.array([3, length], np.int32)
    with pytest.raises(InputError, match="out of range"):
        run_call(Attend(), q, k, v, None, lengths)
    with pytest.raises(InputError, match="out of range"):
        run_call(Append(), k[:, :, :4], q, lengths, np.array(5))


@pytest.mark.parametrize(
    ("index", "wrong", "message"),
    [
        (0, random(2, 3, 3, 16), "cannot share"),
        (0, random(2, 4, 3, 8), "the key has shape"),
        (0, random(4, 3, 16), "rank"),
        (1, random(2, 2, 5, 16, dtype=np.float16), "one type"),
        (2, random(2, 2, 6, 16), "the key has shape"),
        (2, random(2, 2, 5, 2049), "depths"),
        (3, random(3, 4), "broadcast"),
        (3, np.ones(5, bool), "float32"),
        (4, np.ones(3, np.int32), "the lengths"),
        (4, np.ones(2, np.int64), "int32"),
        (6, random(2), "the sinks"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(index, wrong, message):
    inputs = [*tensors(2, 4, 2, 3, 5), None, None, None, None]
    inputs[index] = wrong
    with pytest.raises(CalrtError, match=message):
        run_call(Attend(), *inputs)


def test_one_template_serves_many_lengths():
    op = Attend(causal=True)
    program, feed = program_of(op, *tensors(2, 4, 2, 3, 5), open_axes=True)
    for rows, queries, keys in [(2, 1, 9), (3, 1, 900), (2, 3, 9), (5, 80, 300)]:
        inputs = tensors(rows, 4, 2, queries, keys)
        (y,), _ = run_guarded(program, dict(zip(feed, inputs, strict=True)))
        assert_close(y, attention(op, *inputs))
        assert_plan_is_as_if_walked(program, inputs)
    assert len(program._planners[program.sole_segment]._templates) <= 3


@given(st.sampled_from([0, 3, 70]), st.integers(0, 4), st.booleans(), DEPTHS, DTYPES, st.data())
def test_append(held, fresh, has_room, depth, dtype, data):
    past = random(2, 3, held + fresh * has_room, depth if held or has_room else 7, dtype=dtype)
    new = random(2, 3, fresh, depth, dtype=dtype, seed=1)
    lengths = np.array([held + fresh, data.draw(st.integers(0, held + fresh))], np.int32)
    expected = np.zeros((2, 3, held + fresh, depth), dtype)
    for row, start in enumerate(np.maximum(lengths - fresh, 0)):
        if start:
            expected[row, :, :start] = past[row, :, :start]
        expected[row, :, start : start + fresh] = new[row]
    assert_array_equal(run_call(Append(), past, new, lengths, np.array(held + fresh)), expected)


def test_append_refuses_a_length_that_the_past_does_not_reach():
    with pytest.raises(InputError, match="out of range"):
        run_call(Append(), random(1, 1, 2, 4), random(1, 1, 1, 4), np.int32([5]), np.array(9))


def parts_for(k, v):
    keys = Part(64, k.dtype, k.shape[1], k.shape[3], True)
    return keys, Part(keys.offset + keys.nbytes, v.dtype, v.shape[1], v.shape[3], False)


@given(OPS, QUERIES, DEPTHS, DEPTHS, DTYPES, st.sampled_from([0, 1, 6]), st.data())
def test_pages(op, queries, depth, value_depth, dtype, mask_heads, data):
    starts = [data.draw(st.sampled_from([0, 1, 63, 64, 200, 700])) for _ in range(3)]
    rows = [tensors(1, 6, 2, queries, n + queries, depth, value_depth, dtype) for n in starts]
    masks = [band_mask((mask_heads, queries, n + queries), LOWEST, n) for n in starts]
    parts, sinks = parts_for(*rows[0][1:]), data.draw(st.sampled_from([None, random(6)]))
    caches, records, mask_records = [Pages(parts, n + queries) for n in starts], [], []
    for cache, (_, *whole), start, mask in zip(caches, rows, starts, masks, strict=True):
        for part, x in zip(parts, whole, strict=True):
            cache.write(part, x[0, :, :start])
        records.append(RowRecord(cache.addresses.ctypes.data, start, start + queries))
        mask_records.append(MaskRecord(mask.ctypes.data, mask_heads, *mask.strides[:2]))
    new = [np.concatenate([row[i][:, :, -queries:] for row in rows]) for i in range(3)]
    tables = np.array(records), np.array(mask_records) if mask_heads else None

    y = run_call(AttendPages(op, *parts), *new, *tables, None, sinks)
    for own, inputs, mask, cache in zip(y, rows, masks, caches, strict=True):
        inputs = (*inputs, mask if mask_heads else None, None, None, sinks)
        assert_close(own, attention(op, *inputs)[0])
        assert_array_equal(own, run_call(op, *inputs)[0])
        for part, x in zip(parts, inputs[1:3], strict=True):
            assert_array_equal(cache.read(part, x.shape[2]), x[0])


def test_pages_refuse_a_mask_for_other_heads():
    (q, k, v), mask = tensors(1, 4, 2, 1, 1), random(2, 1, 1)
    cache = Pages(parts := parts_for(k, v), 1)
    rows = np.array([RowRecord(cache.addresses.ctypes.data, 0, 1)])
    masks = np.array([MaskRecord(mask.ctypes.data, 2, 4, 4)])
    with pytest.raises(InputError, match="out of range"):
        run_call(AttendPages(Attend(), *parts), q, k, v, rows, masks)
