"""Branches and loops within a plan, and their fallback on the host."""

import itertools
import random as rng

import attrs
import numpy as np
import pytest

import calrt_async
from calrt_async.core import limits
from calrt_async.engine.brief import BriefExecutor
from calrt_async.engine.executor import Executor
from calrt_async.errors import InputError, Interrupted
from calrt_async.kernels.team import Seat
from calrt_async.operators import Operator, operator
from calrt_async.ops.registry import OperatorRegistry
from tests.support.closeness import KERNEL, assert_close
from tests.support.engine import assert_plan_is_as_if_walked, compile_model, random, run_guarded
from tests.support.models import parse_model, run_onnxruntime

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "yes": True, "nought": np.float32(0)}


def model_of(text, **more):
    return parse_model(text, **CONSTANTS, **more)


def steps_run(program, feed):
    """The outputs, and the kind of each step, as often as it ran."""
    kinds, inputs = [], [np.asarray(feed[info.name]) for info in program.inputs]
    outputs = Executor(program).run(
        inputs, Seat(), on_step=lambda step, *_: kinds.append(step.kind)
    )
    return outputs, kinds


def plans_run(model, program=None, **feed):
    """How many plans it took to give what ONNX Runtime does."""
    feed, program = {k: np.asarray(x) for k, x in feed.items()}, program or compile_model(model)
    expected, plans = run_onnxruntime(model, feed), []
    assert_close(run_guarded(program, feed)[0], expected, KERNEL)
    assert_close(steps_run(program, feed)[0], expected, KERNEL)
    Executor(program).run([feed[x.name] for x in program.inputs], Seat(), on_work=plans.append)
    return len(plans)


class Nest:
    """Writes random branches and loops on square matrices, whose results are exact."""

    def __init__(self, seed):
        self._rng, self._serial = rng.Random(seed), itertools.count()

    def model(self):
        lines, values = self._block(["x", "y"], depth=2)
        results = f"p = Identity ({values[-1]})  q = Identity ({self._rng.choice(values)})"
        return model_of(
            f"g (float[N, N] x, float[N, N] y, int64 n) => (p, q) {{ {lines} {results} }}",
            low=np.float32(-3),
            high=np.float32(3),
        )

    def _names(self, count):
        return [f"v{next(self._serial)}" for _ in range(count)]

    def _block(self, values, depth):
        lines, values = [], list(values)
        for _ in range(self._rng.randint(1, 4)):
            kinds = [self._plain] * 3 + [self._branch, self._loop, self._loop, self._scan] * depth
            line, made = self._rng.choice(kinds)(values, depth - 1)
            lines.append(line)
            values += made
        return " ".join(lines), values

    def _pick(self, values):
        return self._rng.choice(values[-4:] if self._rng.random() < 0.7 else values)

    def _plain(self, values, _depth):
        (y, s, t), a, b = self._names(3), self._pick(values), self._pick(values)
        clipped = f"{s} = Clip ({a}, low, high)  {t} = Clip ({b}, low, high)"
        forms = [f"{y} = {call}" for call in (f"Sub ({a}, {b})", f"Transpose ({a})", f"Neg ({a})")]
        forms += [f"{clipped}  {y} = MatMul ({s}, {t})", f"{y} = Hardmax ({a})"]
        return self._rng.choice(forms), [y]

    def _test(self, name, values):
        (top,) = self._names(1)
        return (
            f"{top} = ReduceMax <keepdims = 0> ({self._pick(values)})  {name} = Less ({top}, high)"
        )

    def _graph(self, inputs, lines, results, types=("",) * 4):
        names = self._names(len(results))
        copies = " ".join(f"{a} = Identity ({b})" for a, b in zip(names, results, strict=True))
        outputs = ", ".join(map(str.__add__, types, names))
        return f"b ({inputs}) => ({outputs}) {{ {lines} {copies} }}"

    def _branch(self, values, depth):
        c, y, z = self._names(3)
        first, second = (
            self._graph("", lines, [self._pick(inner), self._pick(inner)])
            for lines, inner in [self._block(values, depth) for _ in range(2)]
        )
        call = f"{y}, {z} = If ({c}) <then_branch = {first}, else_branch = {second}>"
        return f"{self._test(c, values)}  {call}", [y, z]

    def _loop(self, values, depth):
        i, c, again, u, v, y, z, stack, top = self._names(9)
        lines, inner = self._block([*values, u, v], depth)
        going = self._rng.choice([c, again])
        body = self._graph(
            f"int64 {i}, bool {c}, float[N, N] {u}, float[N, N] {v}",
            f"{lines} {self._test(again, inner)}",
            [going, *[self._pick(inner) for _ in range(3)]],
        )
        state = f"{self._pick(values)}, {self._pick(values)}"
        line = f"""{y}, {z}, {stack} = Loop (n, yes, {state}) <body = {body}>
            {top} = ReduceMax <keepdims = 0> ({stack}, zero)"""
        return line, self._rng.choice([[y, z], [y, z, top]])

    def _scan(self, values, depth):
        u, row, shifted, top, y, z = self._names(6)
        lines, inner = self._block([*values, u, shifted], depth)
        lines = f"""{shifted} = Sub ({u}, {row})  {lines}
            {top} = ReduceMax <keepdims = 0> ({self._pick(inner)}, zero)"""
        results, types = [self._pick(inner), top], ["float[N, N] ", "float[N] "]
        body = self._graph(f"float[N, N] {u}, float[N] {row}", lines, results, types)
        ways = [f"scan_{a}put_{b}" for a in ("in", "out") for b in ("axes", "directions")]
        settings = ", ".join(f"{way} = [{self._rng.randint(0, 1)}]" for way in ways)
        given = f"{self._pick(values)}, {self._pick(values)}"
        return f"{y}, {z} = Scan ({given}) <num_scan_inputs = 1, {settings}, body = {body}>", [y, z]


def check_nest(seed, disable):
    model = Nest(seed).model()
    program = compile_model(model, disable=disable)
    for side, trips in ((2, 2), (3, 3), (1, 1)):
        x, y = (np.round(2 * random(side, side, seed=2 * seed + i)) for i in (0, 1))
        plans_run(model, program, x=x, y=y, n=trips)


@pytest.mark.parametrize("seed", range(12))
def test_random_nests(seed):
    check_nest(seed, ("fuse", "hoist") if seed % 4 == 3 else ("fuse",))


BRANCHING = """g (float[N, 3] x) => (y) {{
    top = ReduceMax <keepdims = 0> (x)  c = Less (nought, top)
    z = If (c) <then_branch = t () => (a) {{ a = Neg (x) }}, else_branch = e () => (b) {{ {} }}>
    y = Sub (z, top) }}"""


def test_a_branch_on_data_stays_in_one_plan_of_any_size():
    model = model_of(BRANCHING.format("b = Identity (x)"))
    program = compile_model(model)
    for rows, sign in itertools.product((4, 7), (1, -1)):
        x = sign * abs(random(rows, 3))
        assert plans_run(model, program, x=x) == 1
        assert_plan_is_as_if_walked(program, [x])


def test_branches_of_different_shapes_fall_back():
    model = model_of(BRANCHING.format("b = Transpose (x)"))
    program = compile_model(model)
    for rows, sign in itertools.product((5, 3), (1, -1)):
        assert plans_run(model, program, x=sign * abs(random(rows, 3))) == (1 if rows == 3 else 2)


@pytest.mark.parametrize("fault", ["b = MatMul (x, x)", "b = Gather (x, far)"])
def test_a_fault_in_a_branch_shows_only_if_that_is_taken(fault):
    program = compile_model(model_of(BRANCHING.format(fault), far=[9, 9]))
    x = abs(random(2, 3))
    np.testing.assert_array_equal(steps_run(program, {"x": x})[0][0], -x - x.max())
    with pytest.raises(InputError, match="node 'b'"):
        steps_run(program, {"x": -x})


WIDE = "w = Expand (x, many)  n = Neg (w)  m = Hardmax (n)  b = ReduceMax <keepdims = 0> (m, zero)"


def test_an_arena_over_the_limit_falls_back_only_for_its_own_shapes(monkeypatch):
    """Each of the branch's two tensors fits."""
    monkeypatch.setattr(limits, "MAX_BYTES", 1 << 20)
    model = model_of(BRANCHING.format(WIDE), many=[1024, 1, 1])
    program = compile_model(model)
    assert [plans_run(model, program, x=abs(random(n, 3))) for n in (64, 5, 70)] == [2, 1, 2]


def test_a_branch_that_is_not_taken_needs_no_memory_on_the_device():
    model, x = model_of(BRANCHING.format(WIDE), many=[1 << 26, 1, 1]), abs(random(2, 3))
    with calrt_async.Runtime(threads=1) as runtime:
        (y,) = runtime.load_sync(model, device="usb_sim").infer_sync({"x": x}).values()
    np.testing.assert_allclose(y, -x - x.max())


def loop(body, results="y", state="float[A, B] v", given="x"):
    return f"""g (float[N, M] x, int64 n) => ({results}) {{
        {results} = Loop (n, yes, {given}) <body = b (int64 i, bool c, {state}) => {body}> }}"""


def test_state_that_grows_falls_back():
    model = model_of(loop("(c, float[C, B] w) { w = Concat <axis = 0> (v, x) }"))
    assert plans_run(model, x=random(2, 3), n=4) == 4


def test_kernels_are_loaded_for_what_a_single_trip_would_work_out(caplog):
    body = """(again, w, seen) {
        again = Less (i, last)  odd = Mod (i, last)  k = Cast <to = 9> (odd)
        w = If (k) <then_branch = t () => (a) { a = Neg (v) },
                    else_branch = e () => (b) { b = Sub (v, x) }>
        seen = Neg (w) }"""
    model = model_of(loop(body, "y, all"), last=2)
    plans_run(model, compile_model(model, disable=("fuse",)), x=random(2, 3), n=9)
    assert "not foreseen" not in caplog.text


def test_what_is_hoisted_does_not_run_without_a_trip():
    program = compile_model(model_of(loop("(c, w) { p = MatMul (x, x)  w = Sub (v, p) }")))
    feed = {"x": random(2, 3), "n": 0}
    np.testing.assert_array_equal(steps_run(program, feed)[0][0], feed["x"])
    with pytest.raises(InputError, match="MatMul"):
        steps_run(program, feed | {"n": 1})


def test_weights_that_are_inputs_are_packed_once():
    model = model_of(loop("(c, w) { w = MatMul (v, x) }"))
    feed = {"x": random(4, 4), "n": 5}
    assert plans_run(model, **feed) == 1
    kinds = steps_run(compile_model(model), feed)[1]
    assert (kinds.count("pack"), kinds.count("matmul")) == (1, 5)


@pytest.mark.parametrize(("count", "products"), [("rows", 1 + 6), ("n", 2 * 2)])
def test_a_recurrence_has_constant_weights_and_multiplies_at_once_if_it_reads_all(count, products):
    body = """(c, next, u, r, seen) {
        row = Gather (x, i)  a = MatMul (row, u)  b = MatMul (h, r)  next = Sub (a, b)
        seen = Identity (next) }"""
    state = "float[128] h, float[128, 128] u, float[128, 128] r"
    weights = {name: random(128, 128, seed=ord(name)) / 16 for name in "UR"}
    text = loop(body, "y, u1, r1, all", state, "H, U, R").replace("Loop (n", f"Loop ({count}")
    text = text.replace("{", "{ first = Shape <end = 1> (x)  rows = Squeeze (first)", 1)
    model = model_of(text, H=random(128), **weights)
    feed = {"x": random(6, 128), "n": 2}
    assert plans_run(model, **feed) == 1
    kinds = steps_run(compile_model(model), feed)[1]
    assert (kinds.count("pack"), kinds.count("matmul")) == (0, products)


@pytest.mark.parametrize(("end", "plans"), [(1, 1), (256, 1), (257, 2), (1100, 4)])
def test_scan_outputs_of_a_loop_that_ends_early_come_in_growing_runs(end, plans):
    body = """(again, w, seen) {
        w = Sub (v, x)  seen = Sub (w, x)  f = Cast <to = 1> (i)  again = Less (f, last) }"""
    model = model_of(loop(body, "y, all"), last=np.float32(end - 1))
    assert plans_run(model, x=random(2, 3), n=2**63 - 1) == plans


@pytest.mark.parametrize(("rows", "is_native"), [(8, True), (7, False)])
def test_slices_by_the_counter_stay_in_the_plan_unless_one_is_cut_short(rows, is_native):
    body = """(c, w) {
        at = Unsqueeze (i, zero)  from = Mul (at, two)  to = Add (from, two)
        part = Slice (x, from, to, zero)  top = ReduceMax (part, zero)  w = Sub (v, top) }"""
    assert (plans_run(model_of(loop(body)), x=random(rows, 3), n=4) == 1) == is_native


@pytest.mark.parametrize(
    ("update", "plans"), [("Sub (v, x)", 2), ("Concat <axis = 0> (v, x)", 5 + 1)]
)
def test_a_sequence_that_each_trip_appends_to_does_not_keep_a_loop_on_the_host(update, plans):
    model = model_of(f"""g (float[N, M] x, int64 n) => (y) {{
        empty = SequenceEmpty ()
        items, last = Loop (n, yes, empty, x) <body = b (int64 i, bool c, seq(float) s, v)
            => (c, more, w) {{ w = {update}  more = SequenceInsert (s, w) }}>
        y = ConcatFromSequence <axis = 0> (items) }}""")
    assert plans_run(model, x=random(2, 3), n=5) == plans


def test_a_loop_is_brief_only_while_it_ends_soon():
    program = compile_model(model_of(loop("(c, w) { w = Sub (v, x) }")))
    brief, x = BriefExecutor(program), np.float32([[1, 2]])
    Executor(program).run([x, np.array(1)], Seat())
    for trips in (5, 2**63 - 1, 0, 9):
        outputs = brief.run([x, np.array(trips)])
        if trips > 9:
            assert outputs is None
        else:
            np.testing.assert_array_equal(outputs[0], x * (1 - trips))


def test_a_loop_that_changes_nothing_still_takes_its_trips():
    program = compile_model(model_of(loop("(c, w) { w = Identity (v) }")))
    seat = Seat()
    seat.limit_trips(100)
    with pytest.raises(Interrupted):
        Executor(program).run([random(2, 3), np.array(1000)], seat)


def test_a_numpy_step_can_cancel_the_endless_loop_that_it_is_in():
    seat, calls = Seat(), []

    @operator("Neg")
    @attrs.frozen
    class Counting(Operator):
        def infer_types(self, x):
            return (x,)

        def compute(self, x):
            calls.append(x.item())
            if len(calls) == 3:
                seat.cancel()
            return -x

    model = model_of(loop("(c, w) { w = Neg (v) }"))
    program = compile_model(model, operators=OperatorRegistry([Counting]))
    with pytest.raises(Interrupted):
        Executor(program).run([np.float32([[2]]), np.array(2**63 - 1)], seat)
    assert calls == [2, -2, 2]


def test_a_simulated_device_is_charged_for_the_trips_that_ran():
    with calrt_async.Runtime(threads=1) as runtime:
        model = runtime.load_sync(model_of(loop("(c, w) { w = Sub (v, x) }")), device="pcie_sim")
        few, more, most = (
            model.infer_sync({"x": random(64, 64), "n": n}).timing.modelled for n in (10, 20, 40)
        )
    assert most - more == pytest.approx(2 * (more - few))
    assert more > few
