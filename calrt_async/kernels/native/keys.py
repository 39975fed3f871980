"""Searches among integer keys: numbers in a table, n-grams in a trie, and words by their hash."""

from typing import Any

from llvmlite import ir

from calrt_async.kernels.classic import (
    HASH_FACTOR,
    HASH_MASK,
    HASH_START,
    NAN_KEY,
    NUMBER_TYPES,
    STARTS_CHARACTER,
    GramNode,
    GramsRecord,
    LexiconEntry,
    LexiconRecord,
)
from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    constant,
    either,
    load,
    load_word,
    loop,
    loop_while,
    select,
    store,
    when,
)
from calrt_async.kernels.native.sweep import Block, block_function

F64 = ir.DoubleType()
_NODE_BYTES = 8 * len(GramNode._fields)
_ENTRY_BYTES = 8 * len(LexiconEntry._fields)

read_grams, read_lexicon = emit.reader(GramsRecord), emit.reader(LexiconRecord)


def read_number(address: Value, source: int) -> Value:
    """A float64 or an int64."""
    match NUMBER_TYPES[source].name:
        case "float32":
            return load(address, kind=F32).convert("fpext", F64)
        case "float64":
            return load(address, kind=F64)
        case "int32":
            return load(address, kind=I32).convert("sext", I64)
    return load_word(address)


def order_key(x: Value) -> Value:
    """As `order_keys`, for a float64 that is not NaN."""
    bits = (x + 0.0).convert("bitcast", I64)
    return bits ^ (bits >> 63 & NAN_KEY)


def _search(first: Value, count: Value, stride: int, key: Value) -> Value:
    """The address of the last of `count` rising words that is at most `key`, or of the first."""
    found, left = Variable(first), Variable(count)
    for _ in loop_while(lambda: left.value > 1):
        half = left.value >> 1
        middle = found.value + stride * half
        found.value = chosen = select(load_word(middle) <= key, middle, found.value)
        # Or else LLVM makes a branch of it, which goes the wrong way half of the time.
        chosen.ir.set_metadata("unpredictable", emit.builder().module.add_metadata([]))
        left.value -= half
    return found.value


def look_up() -> Any:
    """Operands: output, numbers, their type, the keys, their count, the values, and strictness."""

    def generate(block: Block) -> Value:
        out, x = block.operands(2)
        source, keys, count, values, is_strict = map(block.setting, range(2, 7))
        fault, key, item = Variable(constant(0)), Variable(constant(0)), out.column_stride
        lowest, found = load_word(keys), Variable(keys)
        has_no_gaps = (load_word(keys + 8 * (count - 1)) - lowest).equals(count - 1)
        for row in loop(block.rows):
            for column in loop(block.columns):
                for case in emit.switch(source, len(NUMBER_TYPES)):
                    number = read_number(x.row(row) + column * x.column_stride, case)
                    if number.is_float:
                        number = select(number.equals(number), order_key(number), NAN_KEY)
                    key.value = number
                for is_direct in either(has_no_gaps):
                    if is_direct:
                        place = key.value - lowest & NAN_KEY  # without its sign
                        found.value = keys + 8 * emit.at_most(place, count - 1)
                    else:
                        found.value = _search(keys, count, 8, key.value)
                is_known = load_word(found.value).equals(key.value)
                fault.value = select(is_known, fault.value, is_strict)
                value = values + item * select(is_known, found.value - keys >> 3, count)
                for wide in either(item.equals(8)):
                    store(out.row(row) + item * column, load(value, kind=I64 if wide else I32))
        return fault.value

    return block_function(generate)


def _node(address: Value) -> Any:
    return GramNode._make(load_word(address, i) for i in range(len(GramNode._fields)))


def _count_from(r: Any, counts: Value, tokens: Value, start: Value, gap: Value) -> None:
    """Follow the trie from one token for as long as the tokens after it allow."""

    def token(place: Value) -> Value:
        return load(tokens + 4 * place, kind=I32).convert("sext", I64)

    def count(node: Value) -> None:
        column = _node(node).column
        with when(column >= 0):
            store(counts + 4 * column, load(counts + 4 * column, kind=F32) + 1.0)

    with when(token(start) >= 0):
        node, place = Variable(r.trie + _NODE_BYTES * token(start)), Variable(start + gap)
        with when(gap.equals(1)):  # a single token skips nothing, and counts once
            count(node.value)
        for _ in loop_while(lambda: place.value < r.length):
            first, wanted = _node(node.value).first_child, token(place.value)
            children = _node(node.value + _NODE_BYTES).first_child - first
            node.value = _search(r.trie + _NODE_BYTES * first, children, _NODE_BYTES, wanted)
            for goes_on in either((children > 0) & _node(node.value).token.equals(wanted)):
                if goes_on:
                    count(node.value)
                place.value = place.value + gap if goes_on else r.length


@emit.inner
def _count_rows(r: Any, first: Value, gap: Value) -> None:
    for row in loop(emit.at_most(first + r.task_rows, r.rows), start=first):
        counts = r.out + 4 * r.columns * row
        with when(gap.equals(1)):
            for index, mask in emit.vectors(r.columns):
                store(counts + 4 * index, emit.floats(0), mask)
        for start in loop(r.length):
            _count_from(r, counts, r.tokens + 4 * r.length * row, start, gap)


def count_grams() -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        r = read_grams(record)
        return _count_rows(r, task % r.tasks * r.task_rows, task // r.tasks + 1)

    return kernel


def _byte(address: Value) -> Value:
    return load(address, kind=emit.I8).convert("zext", I64)


def _number_of(r: Any, word: Value, length: Value, key: Value) -> Value:
    first, end = (load_word(r.buckets, (key >> r.shift) + i) for i in range(2))
    found = _search(r.entries + _ENTRY_BYTES * first, end - first, _ENTRY_BYTES, key)
    entry = LexiconEntry._make(load_word(found, i) for i in range(len(LexiconEntry._fields)))
    is_likely, difference = (
        key.equals(entry.hash) & length.equals(entry.length),
        Variable(constant(0)),
    )
    for index in loop(select(is_likely, length, 0)):
        difference.value |= _byte(word + index) ^ _byte(index + r.spellings + entry.spelling)
    return select(is_likely & difference.value.equals(0), entry.number, -1)


@emit.inner
def _number_text(r: Any, text: Value, length: Value, numbers: Value) -> Value:
    """Gives the count of words."""
    place, count = Variable(text), Variable(constant(0))

    def kind() -> Value:
        found = Variable(constant(0))
        with when(place.value < text + length):
            found.value = _byte(r.kinds + _byte(place.value))
        return found.value

    for _ in loop_while(lambda: place.value < text + length):
        start, characters = place.value, Variable(constant(0))
        key = Variable(constant(HASH_START))
        for _ in loop_while(lambda: kind() > 0):
            characters.value += kind() & STARTS_CHARACTER
            key.value = (key.value ^ _byte(place.value)) * HASH_FACTOR
            place.value += 1
        with when(characters.value >= r.least):
            number = _number_of(r, start, place.value - start, key.value & HASH_MASK)
            store(numbers + 4 * count.value, number.convert("trunc", I32))
            count.value += 1
        place.value += 1
    return count.value


def number_words() -> Any:
    """`sizes` has each text's length in bytes, and gets its count of words instead."""
    word, set_word = emit.word, emit.set_word

    def kernel(record: int, text: int, sizes: int, texts: int, numbers: int) -> int:
        r = read_lexicon(record)
        for index in range(texts):
            length = word(sizes, index)
            count = _number_text(r, text, length, numbers)
            set_word(sizes, index, count)
            text += length
            numbers += 4 * count
        return 0

    return kernel
