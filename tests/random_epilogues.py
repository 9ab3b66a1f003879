"""Seeded random epilogues, with shared values, broadcasts, splits, cats, views and reductions.

Every step keeps its values near 1 and has a derivative almost everywhere, so errors do not grow and gradients exist.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support import operands, randn

ROWS = 37  # in a program for ragged rows
UNARY = ["torch.tanh({})", "F.silu({})", "F.gelu({})", "torch.sin({})", "F.relu({})", "({} * 0.5 + 0.25)", "-{}"]
BINARY = ["{} + {}", "{} - 0.5 * {}", "{} * torch.tanh({})", "torch.sigmoid({}) * {}", "{} / (1 + {} ** 2)"]
REDUCTIONS = [
    "{x}.sum({dims}, keepdim={keep}) * {scale}",
    "{x}.mean({dims}, keepdim={keep})",
    "{x}.amax({dims}, keepdim={keep})",
    "{x}.amin({dims}, keepdim={keep})",
    "{x}.logsumexp({dims}, keepdim={keep})",
    "{x}.var({dims}, correction=0, keepdim={keep})",
    "torch.linalg.vector_norm({x}, dim={dims}, keepdim={keep}) * {scale}",
]


@dataclass(frozen=True)
class RandomEpilogue:
    source: str
    batch: tuple
    sizes: tuple  # M, N, K
    weights: tuple  # the columns of each part of B
    layout: str
    argument_shapes: tuple

    def function(self):
        names = {"torch": torch, "F": F}
        exec(self.source, names)
        return names["epilogue"]

    def tensors(self, device, dtype, argument_dtype=None):
        """`a`, `b` and the arguments. The epilogue computes in the arguments' dtype."""
        a, b = operands(*self.sizes, device, dtype, batch=self.batch, layout=self.layout)
        if len(self.weights) > 1:
            b = tuple(part.clone() for part in b.split(self.weights, -1))
        return a, b, *(randn(*shape, device=device, dtype=argument_dtype or dtype) for shape in self.argument_shapes)


def random_epilogue(seed, steps=(2, 7), batched=True, ragged=False):
    """With `ragged`, it has `ROWS` rows and no batch. It may reduce over its rows, but never cuts or moves them."""
    rng = random.Random(seed)
    batch = rng.choice([(), (), (), (3,), (2, 3)])
    m, n, k = rng.choice([1, 6, 37, 37, 150]), rng.choice([24, 48, 96, 408]), rng.choice([16, 40])
    weights = rng.choice([(n,), (n,), (n,), (n // 2, n // 2), (n // 2, n // 4, n // 4)])
    batch, m = batch if batched and not ragged else (), ROWS if ragged else m
    writer = _Writer(rng, (*batch, m, n), ragged)
    for _ in range(rng.randint(*steps)):
        writer.step()
    return RandomEpilogue(writer.source(), batch, (m, n, k), weights, rng.choice(["rc", "rr"]), tuple(writer.arguments))


class _Writer:
    """Writes one line at a time, and runs it on zeros to learn its shape."""

    def __init__(self, rng, shape, ragged):
        self.ragged = ragged
        self.rng, self.lines, self.arguments, self.values, self.unused = rng, [], [], [], []
        self.names = {"torch": torch, "F": F, "accum": torch.zeros(shape)}
        bias = self.argument(shape[-1:])
        self.let(f"accum.to({bias}.dtype)" + rng.choice(["", f" + {bias}"]))

    def source(self):
        outputs = dict.fromkeys([*self.unused[-3:], *self.rng.sample(self.values, self.rng.choice([0, 0, 1]))])
        parameters = ", ".join(f"p{i}" for i in range(len(self.arguments)))
        return "\n    ".join([f"def epilogue(accum, {parameters}):", *self.lines, f"return {', '.join(outputs)},\n"])

    def step(self):
        steps = [self.unary, self.broadcast, self.combine, self.gate, self.split, self.rotate, self.join, self.view]
        steps += [self.mask, self.reduce, self.reduce, self.normalise, self.normalise, self.slice]
        large = [x for x in self.values if self.free_dims(self.shape(x)) and self.shape(x)[-1] > 1]
        x = large[-1] if self.rng.random() < 0.7 else self.rng.choice(large)
        self.rng.choice(steps)(x, self.shape(x))

    def shape(self, name):
        return tuple(self.names[name].shape)

    def free_dims(self, shape):
        """All but ragged rows."""
        return range(int(self.ragged and shape[:1] == (ROWS,)), len(shape))

    def let(self, expression):
        name = f"x{len(self.values)}"
        code = compile(expression, "<epilogue>", "eval")
        self.names[name] = eval(code, self.names)
        self.lines.append(f"{name} = {expression}")
        self.values.append(name)
        self.unused = [*(x for x in self.unused if x not in code.co_names), name]
        return name

    def argument(self, shape):
        name = f"p{len(self.arguments)}"
        self.arguments.append(tuple(shape))
        self.names[name] = torch.zeros(shape)
        return name

    def binary(self, x, y):
        return self.let(self.rng.choice(BINARY).format(x, y))

    def divisor(self, n):
        return self.rng.choice([d for d in (2, 3, 4, 8, 12, 24) if n % d == 0] or [n])

    def dims(self, shape):
        some = self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape)))
        return self.rng.choice([(-1,), (-1,), tuple(sorted(some))])

    def unary(self, x, shape):
        self.let(self.rng.choice(UNARY).format(x))

    def broadcast(self, x, shape):
        some = [self.rng.choice([n, n, 1]) for n in shape]
        if self.ragged and len(shape) > 2:  # only a matrix is sliced with the rows
            some[0] = 1
        self.binary(x, self.argument(some[self.rng.randint(0, len(shape)) :]))

    def combine(self, x, shape):
        def fits(other):
            return all(n in (1, mine) for n, mine in zip(self.shape(other)[::-1], shape[::-1], strict=False))

        self.binary(x, self.rng.choice([y for y in self.values if fits(y)]))

    def halves(self, x, shape):
        """Two halves of the columns, in one of the ways that models pair them, and how to join two such again."""
        n = shape[-1]
        if n % 2:
            return f"{x}[..., 1:]", f"{x}[..., :-1]", "torch.cat([{}, {}], -1)"
        heads = f"{x}.unflatten(-1, (-1, {2 * self.divisor(n // 2)}))"
        return self.rng.choice(
            [
                (f"{x}.chunk(2, -1)[0]", f"{x}.chunk(2, -1)[1]", "torch.cat([{}, {}], -1)"),
                (f"{x}[..., ::2]", f"{x}[..., 1::2]", "torch.stack([{}, {}], -1).flatten(-2)"),
                (f"{heads}.chunk(2, -1)[0]", f"{heads}.chunk(2, -1)[1]", "torch.cat([{}, {}], -1).flatten(-2)"),
            ]
        )

    def gate(self, x, shape):
        self.binary(*self.halves(x, shape)[:2])

    def rotate(self, x, shape):
        left, right, join = self.halves(x, shape)
        self.let(join.format(self.binary(left, right), self.binary(right, left)))

    def split(self, x, shape):
        first = self.rng.choice([shape[-1] // 2, max(shape[-1] // 3, 1), self.rng.randrange(1, shape[-1])])
        for i in range(2):
            self.let(self.rng.choice(UNARY).format(f"{x}.split([{first}, {shape[-1] - first}], -1)[{i}]"))

    def slice(self, x, shape):
        dim = self.rng.choice(self.free_dims(shape))
        start, step = self.rng.randrange(shape[dim]) // 2, self.rng.choice([1, 1, 2, 3])
        self.let(self.rng.choice([f"{x}[{':, ' * dim}{start}::{step}]", f"{x}.flip({dim})"]))

    def join(self, x, shape):
        others = [y for y in self.values if self.shape(y) == shape]
        y = self.rng.choice(others) if self.rng.random() < 0.7 or (self.ragged and shape[2:]) else self.argument(shape)
        how = self.rng.choice(["cat", "cat", "stack"])
        self.let(
            f"torch.{how}([{x}, torch.tanh({y})], {self.rng.choice([-1, self.rng.choice(self.free_dims(shape))])})"
        )

    def view(self, x, shape):
        free = self.free_dims(shape)
        order = (*range(free[0]), *self.rng.sample(free, len(free)))
        views = [f"{x}.unflatten(-1, (-1, {self.divisor(shape[-1])}))", f"{x}.permute{order}" if order[1:] else x]
        reshapes = [f"{x}.flatten(1)"] if free[0] else [f"{x}.reshape{shape[::-1]}", f"{x}.reshape(-1, {shape[-1]})"]
        self.let(self.rng.choice([*views, *views, *reshapes]))

    def mask(self, x, shape):
        index = f"torch.arange({x}.shape[-1], device={x}.device)"
        self.let(self.rng.choice([f"torch.where({index} % 3 == 0, {x}, 0.5 * {x})", f"{x}.tril(2)"][: len(shape)]))

    def reduction(self, x, shape, keep):
        dims = self.dims(shape)
        scale = round(math.prod(shape[dim] for dim in dims) ** -0.5, 4)
        return self.let(self.rng.choice(REDUCTIONS).format(x=x, dims=dims, keep=keep, scale=scale))

    def reduce(self, x, shape):
        self.reduction(x, shape, self.rng.random() < 0.5)

    def normalise(self, x, shape):
        norms = [f"{x}.softmax(-1)", f"{x}.log_softmax({self.rng.randrange(len(shape))})"]
        norms += [f"F.{norm}({x}, {shape[-1:]}, eps=0.1)" for norm in ("rms_norm", "layer_norm")]
        if self.rng.random() < 0.5:
            self.let(self.rng.choice(norms))
        else:
            self.binary(x, self.reduction(x, shape, True))
