"""A small language for generating inner loops as LLVM vector code.

A function decorated with `@inner` runs once, while its caller is compiled. Its arguments are
`Value`s, and arithmetic on them emits instructions. Python's own loops therefore unroll, while
`loop`, `vectors` and `when` emit control flow. Addresses are integers, and strides are in bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from calrt_async.kernels.native.calls import declare
from calrt_async.kernels.target import target

LANES = target().lanes
VECTOR_BYTES = 4 * LANES

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

_builder: ContextVar[Any] = ContextVar("builder")
builder = _builder.get


def _arithmetic(integer: str, real: str = "", *, swap: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        operands = [self.ir, constant(other, self.type).ir][:: -1 if swap else 1]
        if self.is_float:  # "contract" lets a product and a sum become one instruction
            return Value(getattr(builder(), real)(*operands, flags=("contract",)))
        return Value(getattr(builder(), integer)(*operands))

    return method


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        compare = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(compare(symbol, self.ir, constant(other, self.type).ir))

    return method


class Value:
    """A scalar or vector in the code being generated. Python numbers mix with it freely."""

    def __init__(self, value: Any) -> None:
        self.ir, self.type = value, value.type
        self.is_float = not isinstance(getattr(self.type, "element", self.type), ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__ = _arithmetic("sdiv")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def convert(self, instruction: str, kind: Any) -> "Value":
        """Apply an LLVM conversion such as "sext", "sitofp" or "bitcast"."""
        return Value(getattr(builder(), instruction)(self.ir, kind))


class Variable:
    """A value that changes inside emitted loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once(builder(), initial.type)
        self.value = initial

    @property
    def address(self) -> Value:
        """Taking it puts the variable on the stack."""
        return Value(self._slot).convert("ptrtoint", I64)

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def on_stack(nbytes: int) -> Value:
    """The address of that much room."""
    return Value(cgutils.alloca_once(builder(), ir.ArrayType(I8, nbytes))).convert("ptrtoint", I64)


def inner(generate: Callable[..., Any]) -> Any:
    """Make a generator callable from numba code, on integers and records. It returns an integer."""

    def lower(context: Any, code: Any, signature: Any, arguments: Any) -> Any:
        def wrap(value: Any, kind: Any) -> Any:
            if isinstance(kind, types.BaseNamedTuple):
                return kind.instance_class(*map(Value, cgutils.unpack_tuple(code, value)))
            return Value(context.cast(code, value, kind, types.int64))

        token = _builder.set(code)
        try:
            result = generate(*map(wrap, arguments, signature.args))
        finally:
            _builder.reset(token)
        return I64(0) if result is None else result.ir

    return declare(generate, types.int64, lower)


def reader(record: Any) -> Any:
    """A function for numba code that reads a record (a named tuple of words) at an address."""
    kind = types.NamedUniTuple(types.int64, len(record._fields), record)

    def lower(context: Any, code: Any, _signature: Any, arguments: Any) -> Any:
        return code.load(code.inttoptr(arguments[0], context.get_value_type(kind).as_pointer()))

    return declare(lambda address: None, kind, lower)


def constant(value: Any, kind: Any = I64) -> Value:
    if isinstance(value, Value):
        return value
    element = getattr(kind, "element", kind)
    number = int(value) if isinstance(element, ir.IntType) else float(value)
    return Value(kind([number] * kind.count) if kind is not element else kind(number))


def floats(value: Any) -> Value:
    return constant(value, FLOATS)


def loop(stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Value]:
    """Emit the body of `for index in loop(stop)` once, as a run-time loop."""
    code = builder()
    bounds = [constant(bound).ir for bound in (start, stop, step)]
    with cgutils.for_range_slice(code, *bounds) as (index, _):
        yield Value(index)


def loop_while(test: Callable[[], Value]) -> Iterator[None]:
    """Emit the body of `for _ in loop_while(test)` once, to run for as long as `test()` holds."""
    code = builder()
    head, body, end = (code.append_basic_block() for _ in range(3))
    code.branch(head)
    code.position_at_end(head)
    code.cbranch(test().ir, body, end)
    code.position_at_end(body)
    yield
    code.branch(head)
    code.position_at_end(end)


def vectors(count: Value, start: Any = 0) -> Iterator[tuple[Value, Value | None]]:
    """Cover `count` elements: an index and no mask for whole vectors, then the masked rest."""
    whole = count & -LANES
    for index in loop(whole, start, LANES):
        yield index, None
    with when(whole < count):
        yield whole, first_lanes(count - whole)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


def either(condition: Value) -> Iterator[bool]:
    """Emit the body of `for holds in either(condition)` twice, once for each outcome."""
    with builder().if_else(condition.ir) as branches:
        for holds, branch in zip((True, False), branches, strict=True):
            with branch:
                yield holds


def switch(selector: Value, count: int) -> Iterator[int]:
    """Emit the body of `for case in switch(selector, count)` once for each value it may have."""
    code = builder()
    end = code.append_basic_block()
    jump = code.switch(selector.ir, end)
    for case in range(count):
        block = code.append_basic_block()
        jump.add_case(case, block)
        code.position_at_end(block)
        yield case
        code.branch(end)
    code.position_at_end(end)


def first_lanes(count: Value) -> Value:
    return Value(INTS(list(range(LANES)))) < splat(count.convert("trunc", I32))


def lane_bits(mask: Value) -> Value:
    """A word with a bit for each lane, the first lowest."""
    return mask.convert("bitcast", ir.IntType(LANES)).convert("zext", I64)


def select(condition: Value, chosen: Any, otherwise: Any) -> Value:
    kind = next((x.type for x in (chosen, otherwise) if isinstance(x, Value)), I64)
    operands = (constant(chosen, kind).ir, constant(otherwise, kind).ir)
    return Value(builder().select(condition.ir, *operands))


def rounded(instruction: str, x: Value, y: Value) -> Value:
    """An instruction such as "fmul" that, unlike `*`, is never contracted with its neighbour."""
    return Value(getattr(builder(), instruction)(x.ir, y.ir))


def pinned(x: Value) -> Value:
    """A vector or word as it is, but LLVM can neither see how it came about nor compute it later.

    That keeps it from regrouping a long sum of integers until the registers run out.
    """
    if not target().is_x86:
        return x
    kind = ir.FunctionType(x.type, [x.type])
    register = "=r,0" if x.type == I64 else "=v,0"
    return Value(builder().asm(kind, "", register, [x.ir], side_effect=True))


def at_least(x: Value, low: Any) -> Value:
    """One instruction. A NaN in `x` stays."""
    return select(x < low, low, x)


def at_most(x: Value, high: Any) -> Value:
    return select(x > high, high, x)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    mask = ir.VectorType(I32, len(lanes))(list(lanes))
    return Value(builder().shuffle_vector(first.ir, second.ir, mask))


def splat(scalar: Value) -> Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    first = Value(builder().insert_element(empty, scalar.ir, I32(0)))
    return shuffle(first, first, [0] * LANES)


def splat_bits(word: Value) -> Value:
    """The float32 whose bits a record holds, in every lane."""
    return splat(word.convert("trunc", I32).convert("bitcast", F32))


def across(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes, leaving the result in each."""
    distance = LANES // 2
    while distance:
        x = combine(x, shuffle(x, x, [lane ^ distance for lane in range(LANES)]))
        distance //= 2
    return x


def any_lane(mask: Value) -> Value:
    return ~mask.convert("bitcast", ir.IntType(LANES)).equals(0)


def first_lane(x: Value) -> Value:
    return Value(builder().extract_element(x.ir, I32(0)))


def transpose(rows: list[Value]) -> list[Value]:
    half = LANES // 2
    zips = [[start + i // 2 + LANES * (i % 2) for i in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [shuffle(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
    return rows


def llvm(name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, kind, f"llvm.{name}")
    return Value(builder().call(function, [argument.ir for argument in arguments]))


def suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def pointer(address: Value, kind: Any) -> Value:
    return address.convert("inttoptr", kind.as_pointer())


def load(address: Value, mask: Value | None = None, kind: Any = FLOATS, fill: Any = 0) -> Value:
    """Lanes outside `mask` touch no memory, and read as `fill`."""
    if mask is None:
        return Value(builder().load(pointer(address, kind).ir, align=1))
    operands = (pointer(address, kind), constant(1, I32), mask, constant(fill, kind))
    return llvm(f"masked.load.{suffix(kind)}.p0", kind, *operands)


def store(address: Value, x: Value, mask: Value | None = None) -> None:
    if mask is None:
        builder().store(x.ir, pointer(address, x.type).ir, align=1)
    else:
        operands = (x, pointer(address, x.type), constant(1, I32), mask)
        llvm(f"masked.store.{suffix(x.type)}.p0", ir.VoidType(), *operands)


def load_word(address: Value, index: Any = 0) -> Value:
    return load(address + 8 * index, kind=I64)


def prefetch(address: Value, *, level: int = 1) -> None:
    """Start fetching a line into the given cache level. Any address is safe."""
    flags = (constant(flag, I32) for flag in (0, 4 - level, 1))
    llvm("prefetch.p0", ir.VoidType(), pointer(address, I8), *flags)


@inner
def set_word(address: Value, index: Value, value: Value) -> None:
    store(address + 8 * index, value)


def invoke(function: Value, *arguments: Value) -> Value:
    """Call another kernel, or a C function, by address."""
    callee = pointer(function, ir.FunctionType(I64, [I64] * len(arguments)))
    return Value(builder().call(callee.ir, [argument.ir for argument in arguments]))


word, call = inner(load_word), inner(invoke)
# For numba code, where `min` and `max` would each be compiled as a function of their own.
lesser, greater = inner(at_most), inner(at_least)
