"""Each record of the table of primitives: its derivative, and its C++."""

import re

import pytest
import torch
from torch.testing import assert_close

from evtc.ir.primitives import PRIMITIVES
from evtc.runtime.cache import compile_kernel
from tests.graphs import primitive_gradients
from tests.op_cases import KINKS, ORDINARY, grid

ON_FLOATS = [
    name for name, p in PRIMITIVES.items() if "f" in p.takes and not (p.gives or p.fault) and "_slope" not in name
]
EAGER = {
    "floordiv": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "detach": lambda x: x.detach() + 0 * x,
    # At a tie, torch's own depend on its version.
    "clamp_min": lambda x, low: torch.where(x >= low, x, low),
    "clamp_max": lambda x, high: torch.where(x <= high, x, high),
    "clamp_min_open": lambda x, low: torch.where(x > low, x, low.detach()),
    "clamp_max_open": lambda x, high: torch.where(x < high, x, high.detach()),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_derivative(name):
    primitive = PRIMITIVES[name]
    floats = [x.requires_grad_() for x in grid(KINKS + ORDINARY, KINKS + ORDINARY)][: primitive.arity]
    operands = [torch.rand_like(floats[0]) < 0.5, *floats] if name == "where" else floats
    g = torch.rand_like(floats[0]) + 0.5
    wanted = torch.autograd.grad(EAGER.get(name, primitive.torch)(*operands), floats, g, materialize_grads=True)
    with torch.no_grad():
        found = primitive_gradients(name, g, *operands)[-len(floats) :]
    for got, want in zip(found, wanted, strict=True):
        assert_close(torch.zeros_like(want) if got is None else got, want, equal_nan=True, rtol=1e-12, atol=1e-14)


TYPES = {"float": "f", "bool": "b", "int8_t": "i", "uint8_t": "i", "int16_t": "i", "int32_t": "i", "int64_t": "i"}


@pytest.mark.parametrize("held", TYPES)
def test_cpp_compiles_without_local_memory(held):
    forms = [form for p in PRIMITIVES.values() if TYPES[held] in p.takes for form in (p.cuda, p.fast) if form]
    lines = [
        f"  {{ const T a = in[{i}], b = in[{i + 100}], c = in[{i + 200}]; out[{i}] = T({form.format(*operands)}); }}"
        for i, form in enumerate(forms + forms)
        for operands in ["abc" if i < len(forms) else ("a", "(T(3))", "(T(1))")]
    ]
    source = "\n".join(
        [
            '#include "math.cuh"',
            f"using T = {held};",
            "namespace evtc {",
            'extern "C" __global__ void primitives(const T* in, T* out) {',
            *lines,
            "}}",
        ]
    )
    kernel = compile_kernel("primitives", source, "sm_90a")
    assert kernel.spill_bytes == 0
    assert set(re.findall(r"(\d+) bytes stack frame", kernel.log)) == {"0"}
