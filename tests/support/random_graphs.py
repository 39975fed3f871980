"""Small random graphs, rich in the neighbouring operators that a compiler likes to rewrite."""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.support.models import graph_model


class RandomGraph:
    """Grows from an input "x" of `shape`. Reshapes leave the first extent open, as exports do."""

    def __init__(self, seed, shape, length):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.shapes = [], {}, {"x": tuple(shape)}
        self.input = self.sample(shape)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.shapes) <= length:
            # Mostly a chain, with now and then a branch.
            x = self.pick(list(self.shapes)[-1 if self.rng.random() < 0.8 else 0 :])
            if made := self.pick(steps)(x, self.shapes[x]):
                self.shapes[self.nodes[-1].output[0]] = tuple(map(int, made))
        values = list(self.shapes)[1:]
        self.outputs = list(dict.fromkeys([values[-1], self.pick(values)]))

    def model(self):
        return graph_model(self.nodes, {"x": self.input}, self.outputs, constants=self.constants)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def sample(self, shape, fan_in=1):
        return np.asarray(self.rng.normal(size=shape) / math.sqrt(fan_in), np.float32)

    def weights(self, *shape, fan_in=1):
        return self.constant(self.sample(shape, fan_in), np.float32)

    def node(self, op_type, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_activation(self, x, shape):
        names = "Relu Relu Sigmoid Tanh LeakyRelu HardSigmoid HardSwish Gelu Neg Abs Identity"
        self.node(self.pick(names.split()), x)
        return shape

    def add_gate(self, x, shape):
        low, high = (self.constant(bound, np.float32) for bound in self.pick([(0, 6), (-1, 1)]))
        gate = self.node("Sigmoid", x) if self.pick([0, 1]) else self.node("Clip", x, low, high)
        self.node("Mul", x, gate)
        return shape

    def add_constant_arithmetic(self, x, shape):
        axis = self.rng.integers(len(shape))
        along = (shape[axis],) + (1,) * (len(shape) - axis - 1)
        operands = self.rng.permutation(
            [x, self.weights(*self.pick([(), along, along, shape[1:]]))]
        )
        self.node(self.pick(["Add", "Mul", "Sub"]), *map(str, operands))
        return shape

    def add_residual(self, x, shape):
        other = self.pick([name for name, found in self.shapes.items() if found == shape])
        self.node(
            self.pick(["Add", "Add", "Mul", "Sub", "Max"]), *self.pick([(x, other), (other, x)])
        )
        return shape

    def add_convolution(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        rank, size, stride = len(shape) - 2, self.pick([1, 3]), self.pick([1, 1, 2])
        group, channels = self.pick([(1, shape[1]), (1, 5), (1, 16), (shape[1], shape[1])])
        w = self.weights(channels, shape[1] // group, *[size] * rank, fan_in=shape[1] * size**rank)
        bias = [self.weights(channels)] if self.pick([0, 1]) else []
        pads = [size // 2] * 2 * rank
        y = self.node("Conv", x, w, *bias, group=group, strides=[stride] * rank, pads=pads)
        if self.pick([0, 1]):
            variance = self.constant(self.rng.uniform(0.5, 2, channels), np.float32)
            self.node(
                "BatchNormalization", y, *[self.weights(channels) for _ in range(3)], variance
            )
        return (shape[0], channels, *[-(-extent // stride) for extent in shape[2:]])

    def add_pool(self, x, shape):
        if len(shape) != 4:
            return None
        if self.pick([0, 1]):
            self.node("Mul", x, self.node("GlobalAveragePool", x))
        else:
            self.node(self.pick(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4)
        return shape

    def add_linear(self, x, shape):
        columns = self.pick([shape[-1], 7])
        y = self.node("MatMul", x, self.weights(shape[-1], columns, fan_in=shape[-1]))
        if self.pick([0, 1]):
            self.node("Add", y, self.weights(columns))
        return (*shape[:-1], columns)

    def add_attention(self, x, shape):
        if len(shape) < 2 or shape[-2] > 32:
            return None
        keys = self.node(
            "Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        )
        scores = self.node(
            "Div", self.node("MatMul", x, keys), self.constant(shape[-1], np.float32)
        )
        self.node("MatMul", self.node("Softmax", scores), x)
        return shape

    def add_normalization(self, x, shape):
        axis = int(self.rng.integers(len(shape)))
        if self.pick([0, 1]):
            self.node("Softmax", x, axis=axis)
        else:
            scale, bias = self.weights(shape[-1]), self.weights(shape[-1])
            self.node("LayerNormalization", x, scale, bias, epsilon=0.1)
        return shape

    def add_reduction(self, x, shape):
        axis = self.rng.integers(len(shape))
        keepdims = int(len(shape) == 1 or self.pick([0, 1]))
        op_type = self.pick(["ReduceMean", "ReduceSum", "ReduceMax"])
        self.node(op_type, x, self.constant([axis]), keepdims=keepdims)
        return shape[:axis] + (1,) * keepdims + shape[axis + 1 :]

    def add_transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        self.node("Transpose", x, perm=order)
        return [shape[axis] for axis in order]

    def add_reshape(self, x, shape):
        cut = self.rng.integers(len(shape))
        merged = (*shape[:cut], math.prod(shape[cut : cut + 2]), *shape[cut + 2 :])
        earlier = [found for found in self.shapes.values() if math.prod(found) == math.prod(shape)]
        target = self.pick([merged, self.pick(earlier)])
        self.node("Reshape", x, self.constant([-1, *target[1:]]))
        return target

    def add_reshape_like(self, x, shape):
        size = math.prod(shape)
        other = self.pick([name for name, found in self.shapes.items() if math.prod(found) == size])
        self.node("Reshape", x, self.node("Shape", other))
        return self.shapes[other]

    def add_concat(self, x, shape):
        axis = int(self.rng.integers(len(shape)))
        other = self.pick([name for name, found in self.shapes.items() if found == shape])
        self.node("Concat", x, other, axis=axis)
        return (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])

    def add_slice(self, x, shape):
        axis, step = self.rng.integers(len(shape)), self.pick([1, 2, -1])
        bounds = (-1, -(2**62)) if step < 0 else (min(shape[axis] - 1, 1), 2**62)
        self.node("Slice", x, *[self.constant([value]) for value in (*bounds, axis, step)])
        return (*shape[:axis], len(range(shape[axis])[slice(*bounds, step)]), *shape[axis + 1 :])

    def add_pad(self, x, shape):
        pads = self.rng.integers(0, 2, (2, len(shape))) * (self.rng.random(len(shape)) < 0.5)
        self.node("Pad", x, self.constant(pads.ravel()))
        return tuple(shape + pads.sum(0))


class TrickyGraph(RandomGraph):
    """Adds near misses of the patterns, and nodes that show up any moved rounding.

    It is written in float32, and `typed_model` has it in `dtype`. If `whole`, its numbers are
    mostly zeros and small integers, so that sums are exact and ties are common.
    """

    def __init__(self, seed, shape, length, *, dtype, whole):
        self.dtype, self.whole, self.sharp = np.dtype(dtype), whole, set()
        super().__init__(seed, shape, length)
        self.outputs += [name for name in self.shapes if name in self.sharp - set(self.outputs)]

    def typed(self, x):
        return x.astype(self.dtype) if x.dtype == np.float32 else x

    def typed_model(self, *, open_shape):
        constants = {name: self.typed(x) for name, x in self.constants.items()}
        feed = {"x": self.typed(self.input)}
        model = graph_model(self.nodes, feed, self.outputs, constants=constants, opset=22)
        for node in model.graph.node:
            if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
                node.attribute[0].i = helper.np_dtype_to_tensor_dtype(self.dtype)
        for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
            if open_shape:
                dim.dim_param = f"n{axis}"
        return model

    def sample(self, shape, fan_in=1):
        if not self.whole:
            return super().sample(shape, fan_in)
        density = self.pick([1, 0.3, 0.02]) if math.prod(shape) > 100 else 1
        numbers = self.rng.integers(-3, 4, shape) * (self.rng.random(shape) < density)
        return np.asarray(numbers, np.float32)

    def number(self, *options, shape=()):
        return self.constant(np.full(shape, self.pick(options)), np.float32)

    def usually(self, usual, *others):
        return usual if self.rng.random() < 0.8 else self.pick(others)

    def shared(self, name, shape):
        """Let later nodes read a value from inside a pattern."""
        if self.rng.random() < 0.15:
            self.shapes[name] = tuple(shape)
        return name

    def sharp_node(self, op_type, *inputs, **attributes):
        """A node whose result may change altogether with the last bit of an input."""
        self.sharp.add(name := self.node(op_type, *inputs, **attributes))
        return name

    def as_float(self, x):
        return self.sharp_node("Cast", x, to=TensorProto.FLOAT)

    def add_comparison(self, x, shape):
        twin = self.pick([name for name, found in self.shapes.items() if found == shape])
        other = self.pick([twin, self.number(0, 0, 1, -2)])
        test = self.sharp_node(self.pick(["Greater", "Less", "Equal"]), x, other)
        if self.pick([0, 1]):
            self.as_float(test)
        else:
            self.node("Where", test, x, self.number(-5))
        return shape

    def add_rounding(self, x, shape):
        if self.pick([0, 1]):
            x = self.node("Div", x, self.number(3, 41, 0.1))
        if kind := self.pick(["Floor", "Ceil", "Round", "Sign", "", ""]):
            self.sharp_node(kind, x)
        else:
            to = self.pick([TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT16])
            if to == TensorProto.FLOAT16:  # a rounding like any other, but one that must happen
                self.node("Cast", self.node("Cast", x, to=to), to=TensorProto.FLOAT)
            else:
                self.as_float(self.sharp_node("Cast", x, to=to))
        return shape

    def add_choice(self, x, shape):
        axis = int(self.rng.integers(len(shape)))
        self.as_float(self.sharp_node("ArgMax", x, axis=axis))
        return (*shape[:axis], 1, *shape[axis + 1 :])

    def add_top_filter(self, x, shape):
        """Gives ones throughout, if all readers of `x` see the same value."""
        last = self.constant([-1])
        if self.pick([0, 1]):
            top = self.node("TopK", x, self.constant([1]))
            self.nodes[-1].output.append(f"{top}_places")
        else:
            top = self.shared(self.node("ReduceMax", x, last), (*shape[:-1], 1))
        hits = self.node("Cast", self.node("Equal", x, top), to=TensorProto.FLOAT)
        self.node("ReduceMax", hits, last)
        return (*shape[:-1], 1)

    def add_pole(self, x, shape):
        if self.pick([0, 1]):
            self.sharp_node("Sqrt", x)
        else:
            twin = self.pick([name for name, found in self.shapes.items() if found == shape])
            self.sharp_node("Div", twin, x)
        return shape

    def add_cancellation(self, x, shape):
        large = self.number(1000, 3)
        match self.pick(["shift", "scale", "square"]):
            case "shift":
                self.node("Sub", self.node("Add", x, large), large)
            case "scale":
                self.node(self.pick(["Mul", "Div"]), self.node("Sub", x, large), self.number(0.1))
            case "square":
                self.node("Sub", self.node("Mul", x, x), self.node("Mul", self.node("Abs", x), x))
        return shape

    def add_spelt_normalization(self, x, shape):
        axis = self.usually(self.pick([-1, len(shape) - 1]), 0, len(shape) // 2)
        narrow = [1 if i == axis % len(shape) else n for i, n in enumerate(shape)]

        def mean(name):
            own = self.usually(axis, -1)
            result = self.node("ReduceMean", name, self.constant([own]))
            return self.shared(result, narrow) if own == axis else result

        centre = self.usually(x, self.node("Abs", x))
        d = self.shared(self.node("Sub", x, mean(centre)), shape) if self.pick([0, 1, 1]) else x
        power = self.constant(self.usually(2, 4), np.float32)
        squares = self.node(*self.pick([("Pow", d, power), ("Mul", d, d)]))
        raised = self.usually((), (1,), (1,) * (len(shape) + 1))
        root = self.node("Sqrt", self.node("Add", mean(squares), self.number(0.1, shape=raised)))
        if self.pick([0, 1]):
            y = self.node("Div", d, root)
        else:
            y = self.node("Mul", d, self.node("Div", self.number(self.usually(1, 2)), root))
        shape = np.broadcast_shapes(shape, raised)
        for op_type in self.pick([(), ("Mul",), ("Mul", "Add"), ("Add", "Mul")]):
            vector = self.usually((4 if shape[-1] == 1 else shape[-1],), (1,), (*shape[-2:-1], 1))
            y = self.node(op_type, self.shared(y, shape), self.weights(*vector))
            shape = np.broadcast_shapes(shape, vector)
        return shape

    def add_masked_attention(self, x, shape):
        if len(shape) < 2 or shape[-2] > 32:
            return None
        rank, rows = len(shape), shape[-2]
        square = (*shape[:-1], rows)
        keys = self.node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        factor = self.number(0.25, -0.1, 0, shape=self.usually((), (1,), (1, 1), (rows, 1)))
        early = self.pick([0, 1])
        y = self.node("MatMul", self.node("Mul", x, factor) if early else x, keys)
        y = self.shared(y if early else self.node("Mul", factor, y), square)
        if self.pick([0, 1]):
            mask = self.usually((rows, rows), (rows,), (rows, 1), (), (2, *[1] * rank))
            hidden = -100.0 * self.rng.integers(0, 2, mask)
            y = self.node(self.usually("Add", "Sub"), y, self.constant(hidden, np.float32))
            square = np.broadcast_shapes(square, mask)
        y = self.shared(self.node("Softmax", y, axis=self.usually(-1, -2)), square)
        if self.pick([0, 1]):
            y = self.node("Where", self.node("IsNaN", y), self.number(self.usually(0, 1)), y)
        self.node("MatMul", y, x)
        return (*square[:-1], shape[-1])

    def add_padded_convolution(self, x, shape):
        if len(shape) != 4:
            return None
        pads = np.array([[0, self.usually(0, 1), 1, 1], [0, 0, 1, 1]])
        mode, fill = self.usually("constant", "edge"), self.number(self.usually(0, 1))
        y = self.node("Pad", x, self.constant(pads.ravel()), fill, mode=mode)
        channels = shape[1] + pads[0, 1]
        self.node("Conv", y, self.weights(16, channels, 3, 3, fan_in=9 * channels))
        return (shape[0], 16, *shape[2:])

    def add_transposed_convolution(self, x, shape):
        if len(shape) not in (3, 4) or math.prod(shape) > 3000:
            return None
        sizes, strides = self.rng.integers(1, 4, (2, len(shape) - 2)).tolist()
        w = self.weights(shape[1], 3, *sizes, fan_in=shape[1])
        self.node("ConvTranspose", x, w, strides=strides)
        sides = zip(shape[2:], strides, sizes, strict=True)
        return (shape[0], 3, *[(n - 1) * stride + size for n, stride, size in sides])

    def add_quantized_linear(self, x, shape):
        if self.dtype != np.float32:
            return None
        size, parameters = shape[-1], (self.number(0.5, 2), self.constant(9, np.uint8))
        codes = self.sharp_node("QuantizeLinear", x, *parameters)
        w = self.constant(self.rng.integers(-3, 4, (size, size)), np.int8)
        scales = self.constant(2.0 ** self.rng.integers(0, 3, self.pick([(), size])), np.float32)
        w = self.node("DequantizeLinear", w, scales, axis=self.usually(1, 0))
        self.node("MatMul", self.node("DequantizeLinear", codes, *parameters), w)
        return shape
