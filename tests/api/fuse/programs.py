"""Random functions of several products, as source text with the shapes of their arguments."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.gradients import frozen

WIDE = 264  # a norm's factor crosses a product only if its rows are wider than a tile
SCOPE = {"torch": torch, "F": F}
NORMS = [
    "F.rms_norm({x}, {x}.shape[-1:], {g}, 1e-6)",
    "{g} * ({x}.to(FLOAT) * torch.rsqrt({x}.to(FLOAT).pow(2).mean(-1, keepdim=True) + 1e-6)).to({x}.dtype)",
    "({x}.to(FLOAT) * ({x}.to(FLOAT).square().mean(-1, True) + 1e-6).rsqrt() * (1 + {g}.to(FLOAT))).type_as({x})",
    "{x} / ({x}.square().mean(-1, keepdim=True) + 1e-3).sqrt() * {g}",
    "F.layer_norm({x}, {x}.shape[-1:], {g})",
    "{x} * {g} / {x}.abs().mean(-1, keepdim=True).add(0.1)",
]
UNARY = [
    *("F.silu({x})", "F.gelu({x})", "{x}.tanh()", "-{x}", "{x} * 0.75", "{x} + 0.5", "{x}.softmax(-1) * 4"),
    *("{x} - {x}.mean(-2, keepdim=True)", "{x} * {x}.mean(-1, keepdim=True).cos()", "{x} + {x}.mean()"),
    *("{x}.flip(-1)", "{x}.flip(-2)", "{x}.clone()", "{x}.to(FLOAT).sin().to({x}.dtype)", "{x} + {x}.detach()"),
]
SIDES = ["{x}", "{x}", "{x}.mT", "{x}.sum(-1)", "{x}.square().mean()", "{x}.mean(-2)", "{x}.to(FLOAT)", "{x}[..., 1:]"]


@dataclass(frozen=True)
class Program:
    text: str
    arguments: tuple  # for each: its shape, its scale, whether it lies by columns, and whether it is frozen
    repeats: dict  # the positions that are given an earlier one's very tensor
    silent: int | None  # an output that gets no gradient

    def source(self, dtype):
        return self.text.replace("FLOAT", str(torch.promote_types(dtype, torch.float32)))

    def eager(self, dtype):
        scope = dict(SCOPE)
        exec(self.source(dtype), scope)
        return scope["program"]

    def tensors(self, device, dtype):
        tensors = []
        for shape, scale, by_columns, is_frozen in self.arguments:
            x = (torch.randn(shape, device=device) * scale).to(dtype)
            x = x.mT.contiguous().mT if by_columns else x
            tensors.append(frozen(x) if is_frozen else x)
        return tensors

    def calling(self, fn):
        def call(*tensors):
            outputs = fn(*(tensors[self.repeats.get(i, i)] for i in range(len(tensors))))
            return [y.detach() if i == self.silent else y for i, y in enumerate(outputs)]

        return call


class _Writer:
    def __init__(self, seed, widths):
        self.rng, self.widths = random.Random(seed), widths
        self.arguments, self.repeats, self.lines = [], {}, []
        self.scope = {**SCOPE, "FLOAT": torch.float32}
        self.values, self.unused = [], {}

    def chance(self, p):
        return self.rng.random() < p

    def shape(self, name):
        return tuple(self.scope[name].shape)

    def argument(self, *shape, scale=1.0):
        position = len(self.arguments)
        alike = [i for i, each in enumerate(self.arguments) if each[:2] == (shape, scale) and i not in self.repeats]
        if alike and self.chance(0.15):
            return f"a{self.rng.choice(alike)}"
        if alike and self.chance(0.1):
            self.repeats[position] = self.rng.choice(alike)
        self.arguments.append((shape, scale, len(shape) > 1 and self.chance(0.1), self.chance(0.15)))
        self.scope[f"a{position}"] = torch.zeros(shape)
        return f"a{position}"

    def let(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self.scope[name] = eval(expression, self.scope)
        self.values.append(name)
        self.unused[name] = None
        return name

    def pick(self, fits=lambda shape: True):
        names = [name for name in self.values if fits(self.shape(name))]
        name = names and (names[-1] if self.chance(0.6) else self.rng.choice(names))
        return self.use(name) if name else None

    def use(self, name):
        self.unused.pop(name, None)
        return name

    def like(self, x, dims=slice(None)):
        """Another value whose shape has these dimensions of `x`'s."""
        names = [name for name in self.values if name != x and self.shape(name)[dims] == self.shape(x)[dims]]
        return self.use(self.rng.choice(names)) if names and self.chance(0.8) else self.argument(*self.shape(x))

    def times(self, x, n=None):
        """An expression for `x` times a weight."""
        *batch, _, k = self.shape(x)
        n, scale, form = n or self.rng.choice(self.widths), k**-0.5, self.rng.randrange(12)
        if form == 0 and batch:
            return f"{x} @ {self.argument(*batch, k, n, scale=scale)}"
        if form == 1:
            return f"torch.einsum('...k,nk->...n', {x}, {self.argument(n, k, scale=scale)})"
        if form == 2 and n > 2:
            parts = (self.argument(rows, k, scale=scale) for rows in (n // 2, n - n // 2))
            return f"F.linear({x}, torch.cat([{', '.join(parts)}]))"
        if form == 3:
            return f"{x} @ ({self.argument(k, n, scale=scale)} * {self.argument(n)})"
        if form < 6:
            return f"{x} @ {self.argument(k, n, scale=scale)}"
        return f"F.linear({x}, {self.argument(n, k, scale=scale)}{f', {self.argument(n)}' if form < 8 else ''})"

    def normed(self, x):
        return self.use(self.let(self.rng.choice(NORMS).format(x=x, g=self.argument(self.shape(x)[-1]))))

    def product(self):
        self.let(self.times(self.pick()))

    def residual(self):
        x = self.pick()
        self.let(f"{x} + {self.times(self.like(x, slice(-1)), self.shape(x)[-1])}")

    def norm_and_siblings(self):
        x, n = self.normed(self.pick()), self.rng.choice(self.widths)
        for _ in range(self.rng.randint(1, 3)):
            y = self.let(self.times(x, n if self.chance(0.7) else None))
            if self.chance(0.4):
                self.rotary(self.use(y))

    def gated(self):
        x, n = self.pick(), self.rng.choice(self.widths)
        x, y = (self.normed(x), self.normed(self.like(x))) if self.chance(0.3) else [self.normed(x)] * 2
        self.let(f"{self.rng.choice(['F.silu', ''])}({self.times(x, n)}) * ({self.times(y, n)})")

    def rotary(self, x=None):
        x = x or self.pick()
        *_, m, n = self.shape(x)
        if n % 4:
            return self.let(f"{x} * {self.argument(n)}")
        heads, table = f"{x}.unflatten(-1, (2, -1))", self.argument(m, 1, n // 2)
        turned = f"torch.cat([-{heads}[..., {n // 4}:], {heads}[..., :{n // 4}]], -1)"
        return self.let(f"({heads} * {table}.cos() + {turned} * {table}.sin()).flatten(-2)")

    def head_norm(self):
        if x := self.pick(lambda shape: shape[-1] % 2 == 0 and shape[-1] > 8):
            n = self.shape(x)[-1] // 2
            self.let(f"F.rms_norm({x}.unflatten(-1, (2, -1)), ({n},), {self.argument(n)}, 1e-6).flatten(-2)")

    def sum(self):
        x, n = self.pick(), self.rng.choice(self.widths)
        others = (self.times(self.like(x, slice(-1)), n) for _ in range(self.rng.randint(1, 2)))
        self.let(self.times(x, n) + "".join(self.rng.choice([" + ", " + ", " - ", " + 0.5 * "]) + y for y in others))

    def adapter(self):
        x, n = self.pick(), self.rng.choice(self.widths)
        self.let(f"{self.times(x, n)} + ({self.times(self.use(self.let(self.times(x, 4))), n)}) * 0.75")

    def cat(self):
        x = self.pick()
        y, dim = (self.like(x, slice(-1)), -1) if self.chance(0.8) else (self.like(x), -2)
        self.let(self.times(self.use(self.let(f"torch.cat([{x}, {y}], {dim})"))))

    def two_values(self):
        x = self.pick()
        (m, k), y = self.shape(x)[-2:], self.like(x)
        if self.chance(0.5):
            scores = self.use(self.let(f"({x} @ {y}.mT / {k**0.5:.3}).softmax(-1)"))
            return self.let(f"{scores} @ {self.like(x, slice(-1))}")
        return self.let(f"{x}.mT @ {y} / {m**0.5:.3}")

    def pointwise(self):
        self.let(self.rng.choice(UNARY).format(x=self.pick()))

    def binary(self):
        x = self.pick()
        self.let(f"{x} {self.rng.choice('+-*')} {self.like(x)}")

    def view(self):
        x = self.pick()
        *batch, m, n = self.shape(x)
        views = ["{x}.mT", "{x}.flatten(0, -2)", "{x}.transpose(0, -2)", *["{x}[None]"] * (not batch)]
        views += ["{x}[..., 1:, :]", "{x}[..., ::2, :]"] * (m > 5) + ["{x}.chunk(2, -1)[1]"] * (n > 8)
        views += ["{x}.unflatten(-1, (2, -1)).transpose(-2, -3)"] * (n % 2 == 0 and n > 8 and len(batch) < 2)
        views += ["{x}[-1]", "{x}.sum(0)"] * bool(batch) + ["{x}.expand(2, -1, -1)"] * (not batch)
        self.let(self.rng.choice(views).format(x=x))

    def program(self, count):
        rng = self.rng
        self.values.append(self.argument(*rng.choice([(19,), (19,), (3, 7), (24,)]), rng.choice(self.widths)))
        steps = [self.product, self.residual, self.gated, self.rotary, self.head_norm, self.sum, self.adapter, self.cat]
        steps += [self.two_values, self.binary, *[self.norm_and_siblings, self.pointwise, self.view] * 2]
        for step in (self.product, *rng.choices(steps, k=count), rng.choice([self.product, self.norm_and_siblings])):
            step()
        sides = [rng.choice(SIDES).format(x=rng.choice(self.values)) for _ in range(rng.choice([0, 0, 1, 2]))]
        outputs, names = [*self.unused, *sides], (f"a{i}" for i in range(len(self.arguments)))
        text = "\n    ".join([f"def program({', '.join(names)}):", *self.lines, f"return {', '.join(outputs)},"])
        silent = rng.randrange(len(outputs)) if len(outputs) > 1 and self.chance(0.25) else None
        return Program(text, tuple(self.arguments), self.repeats, silent)


def random_program(seed, steps=(1, 5), widths=(WIDE, WIDE, 40, 18)):
    writer = _Writer(seed, widths)
    return writer.program(writer.rng.randint(*steps))
