"""Random chains of ops on tensors of any rank. Each must match ONNX Runtime."""

import numpy as np
import pytest
from onnx_files import floats, onnx_file, runtime_results

import qcompile


class Chain:
    """Writes nodes one after another. `shape` is the last result's, with its batch."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.shape = [2, *self.random.choice([1, 2, 3, 4, 6], self.random.integers(1, 5)).tolist()]
        self.last, self.lines, self.constants = "x", [], {}

    def add(self, op, *inputs):
        self.last = f"t{len(self.lines)}"
        self.lines.append(f"{self.last} = {op} ({', '.join(map(self.name_of, inputs))})")
        return self.last

    def name_of(self, x):
        if isinstance(x, str):
            return x
        self.constants[name := f"c{len(self.constants)}"] = x
        return name

    def axis(self):
        return int(self.random.integers(1, len(self.shape)))

    def transpose(self):
        order = [0, *(self.random.permutation(len(self.shape) - 1) + 1).tolist()]
        self.add(f"Transpose <perm = {order}>", self.last)
        self.shape = [self.shape[axis] for axis in order]

    def reshape(self):
        sizes, left = [], int(np.prod(self.shape[1:]))
        for _ in range(self.random.integers(4)):
            sizes.append(int(self.random.choice([n for n in range(1, 9) if left % n == 0])))
            left //= sizes[-1]
        self.shape = [2, *sizes, left]
        self.add("Reshape", self.last, [-1, *self.shape[1:]])

    def through_the_batch(self):
        folded = self.add("Reshape", self.last, [-1, self.shape[-1]])
        turned = self.add("Softmax <axis = 0>", self.add("Transpose", folded))
        self.add("Reshape", self.add("Transpose", turned), [-1, *self.shape[1:]])

    def gather(self):
        axis, count = self.axis(), int(self.random.integers(1, 5))
        self.add(
            f"Gather <axis = {axis}>", self.last, self.random.integers(self.shape[axis], size=count)
        )
        self.shape[axis] = count

    def with_a_constant(self):
        shape = [size if self.random.random() < 0.4 else 1 for size in self.shape[self.axis() :]]
        operands = [self.last, floats(*shape)][:: self.random.choice([1, -1])]
        self.add(self.random.choice(["Add", "Sub", "Mul", "Max", "Min"]), *operands)

    def with_a_reduction(self):
        x, kind = self.last, self.random.choice(["Mean", "Max", "Sum", "L2", "Min"])
        self.add("Sub", x, self.add(f"Reduce{kind}", x, sorted({self.axis(), self.axis()})))

    def softmax(self):
        self.add(f"LogSoftmax <axis = {self.axis()}>", self.last)

    def dense(self):
        outputs = int(self.random.integers(1, 6))
        self.add("MatMul", self.last, floats(self.shape[-1], outputs))
        self.shape[-1] = outputs

    def concat(self):
        x, axis = self.last, self.axis()
        self.add(f"Concat <axis = {axis}>", x, self.add("Tanh", x))
        self.shape[axis] *= 2

    def where(self):
        x = self.last
        self.add(
            "Where", self.add("Greater", x, 0.1234), self.add("Neg", x), floats(self.shape[-1])
        )

    def quantize(self):
        self.add(
            "DequantizeLinear",
            self.add("QuantizeLinear", self.last, 0.0317, np.int8(3)),
            0.03,
            np.int8(3),
        )


STEPS = [
    *(Chain.transpose, Chain.transpose, Chain.reshape, Chain.through_the_batch, Chain.gather),
    *(Chain.with_a_constant, Chain.with_a_reduction, Chain.softmax, Chain.dense, Chain.concat),
    *(Chain.where, Chain.quantize),
]


def random_file(seed):
    """A file, and an input for it."""
    chain = Chain(seed)
    x = floats(3, *chain.shape[1:])
    for step in chain.random.choice(STEPS, 6):
        step(chain)
    inputs = f"float[N, {', '.join(map(str, x.shape[1:]))}] x"
    return onnx_file(inputs, "\n".join(chain.lines), 18, chain.last, **chain.constants), x


@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_matches_onnx_runtime(seed):
    path, x = random_file(seed)
    np.testing.assert_allclose(
        qcompile.import_onnx(path)(x), runtime_results(path, x)[0], 1e-4, 1e-4
    )
