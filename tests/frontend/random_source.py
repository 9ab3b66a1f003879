"""Random source for `def fn(x, ...)`, much of it wrong, and what eager and evtc each make of it."""

import ast
import re
import sys
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import evtc
from evtc.frontend import ops
from tests import op_cases

HEADER = "def fn(x, y, s, w, t, k, m, z, e, none, items, table):\n"
TENSORS = """
    x; x; x; y; y; w; t; m; z; e; x[:1]; x[:, :1]; x[None]; x.T; x.clone(); y.clone(); x.view(7, 3, 4); x.float()
    w.float(); z.float(); (y * 3).int(); (x * 3).long(); t.byte(); t[:, None]; t[0]; m[0, 0]; x.round(); y.sigmoid()
"""
SIZES = "0; 1; -1; k; (); (0,); (1, 0); [-1]; (0, 0); (2, -1); (7, 12); (12,); (-2, k); x.shape; [x, y]; (w, t)"
DTYPES = "None; torch.int32; torch.uint8; torch.bool; torch.float32; torch.float64; int; float"
NUMBERS = "0; 1; -1; 2; -2; 3; 7; 12; 300; k; -k; s; -s; 0.0; -0.0; 0.5; 2.0; -1.5; True; False; math.inf; math.nan"
EXTREMES = "2**31; 2**63; -2**63; 2**64; k**40; 10**400; 1e308; 1j"
OTHERS = """
    none; []; x.shape[0]; items; table; 'sum'; 'none'; 'mean'; 'floor'; 'trunc'; 'tanh'; ''; ...; len
"""
ATOMS = op_cases.cases(f"{TENSORS}; {NUMBERS}; {NUMBERS}; {EXTREMES}; {SIZES}; {DTYPES}; {OTHERS}")
CASES = op_cases.POINTWISE + op_cases.INTEGER + op_cases.STRUCTURAL
# Eager's values are not ours to match: they are random, or never written.
SPELLINGS = [
    name
    for name in sorted(ops.SPELLINGS)
    if "__" not in name and not any(word in name for word in ("rand", "dropout", "bernoulli", "empty", "rrelu"))
]


def _argument(random, annotation):
    pools = {"Value": TENSORS, "int": NUMBERS, "bool": "True; False", "None": "None", "tuple": SIZES, "Any": SIZES}
    fitting = [pool for word, pool in pools.items() if word in str(annotation)] or [OTHERS]
    return random.choice(ATOMS if random.random() < 0.1 else op_cases.cases(random.choice(fitting)))


def call(random):
    """Any op, with arguments that are mostly of the right kinds."""
    name, args = random.choice(SPELLINGS), []
    if type(ops.SPELLINGS[name]) is ops.Op:
        by_name = False
        for each in ops.SPELLINGS[name].signature.parameters.values():
            if each.kind is each.VAR_KEYWORD or each.name == "dtype":
                args += [f"dtype={random.choice(op_cases.cases(DTYPES))}"] * (random.random() < 0.4)
            elif each.default is each.empty or random.random() < 0.5:
                by_name = by_name or each.kind is each.KEYWORD_ONLY
                args.append(f"{each.name}=" * by_name + _argument(random, each.annotation))
                continue
            by_name = True
    else:
        args = [_argument(random, int) for _ in range(random.randint(1, 2))]
    if name.startswith("Tensor."):
        name = f"({args.pop(0)}){name.removeprefix('Tensor')}"
    return f"{HEADER}    return x * 0, {name}({', '.join(args)})"


def mutation(random):
    """An op's own test case, with one or two operands changed."""
    tree = ast.parse(random.choice([case for case in CASES if "empty" not in case and "rrelu" not in case]))
    leaves = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) or len(getattr(node, "id", "")) == 1]
    leaves = [node for node in leaves if getattr(node, "id", "") != "F"]
    for node in random.sample(leaves, min(len(leaves), random.choice([1, 1, 2]))):
        is_tensor = getattr(node, "id", "s") != "s" and random.random() < 0.8
        node.__class__, node.id = ast.Name, f"({random.choice(op_cases.cases(TENSORS) if is_tensor else ATOMS)})"
    return f"{HEADER}    return x * 0, {ast.unparse(tree)}"


# A capital letter stands for a tensor (T), a number (N), a container (L), a condition (C) or statements (S).
GRAMMAR = {
    "T": """
        u; v; x; y; w; T + T; T * N; N - T; -T; T.sin(); T if C else T; T[N]; T[:, N:N]; T[..., ::N]; T.T; T.clone()
        T.sum(N, keepdim=C); sum(T * i for i in L); (lambda q, r=N: q * r)(T); helper(T); (u := T); [T, T][N]
        {'a': T, N: T}[N]; torch.where(T > N, T, N); T.mul_(N); T.flip(N); torch.stack([T + i for i in L]); +T
        T.float().double(); T.view(-1); T.contiguous(); T.chunk(N)[N]; max([(N, 0), (N, 1)])[1] * T; T.to(T)
    """,
    "N": """
        0; 1; 2; -1; 0.5; k; s; n; n; True; N + N; N - N; N * N; N / N; N // N; N % N; N ** 2; 2 ** (N % 5); -N; ~N
        N & N; N >> N; abs(N); int(N); float(N); round(N); round(N, N); min(N, N); max(L); len(L); sum(L); L[N]
        T.shape[N]; T.ndim; len(T); C; N if C else N; N or N; N and N; math.sqrt(N); math.floor(N); divmod(N, N)[N]
        pow(N, 2, N); table['a']; table.get('c', N); L.count(N); L.index(N); len(f'{N}'); len(str(L)); (n := N)
        N.real; N.bit_length(); math.prod(L); math.gcd(N, N); math.log(N, N); ls.pop(); next(iter(L), N)
        min(L, key=abs)
    """,
    "L": """
        ls; ls; items; (N, N); [N, N, N]; []; range(N % 4); T.shape; L[N:]; L[::-1]; L + L; L * 2; sorted(L); [*L, N]
        list(reversed(L)); [i * N for i in L if C]; tuple(map(abs, L)); list({N: 0, N: 1}); sorted({N, N})
        [i + j for i, j in zip(L, L)]; [i for i, _ in enumerate(L, N)]; list(table.values()); list(filter(None, L))
        [f() for f in [lambda: i for i in L]]; sorted(L, key=lambda i: -i, reverse=C)
    """,
    "C": """
        True; False; N < N; N == N; N <= N < N; not C; C and C; C or C; N in L; L == L; L < L; none is None; bool(L)
        u is v; isinstance(N, int); isinstance(N, (float, bool)); type(N) is int; any(L); all(i > N for i in L)
        N is True
        T.dtype == torch.float64; 'a' in table; isinstance(L, tuple); hasattr(N, 'shape'); T.shape == T.shape
        T == None
    """,
    "S": """
        u = T; v = T; n = N; ls = list(L); u += T; v *= N; n += N; ls += L; u, v = T, T; n, *ls = L; u[N] = N
        u[:, N:] += N; ls[N] = N; ls.append(N); ls.sort(); ls.extend(L); del ls[N]; del n; assert C; T; u = v = T
        if C:|>S|else:|>S; if C:|>return u * N, v; for n in L[:4]:|>S; for i in L[:4]:|>if C: break|>S|else:|>S
        while n < 3:|>n += 1|>if C: continue|>u = T; def helper(q, r=N):|>return q * r + n; with torch.no_grad():|>v = T
        def helper(q):|>nonlocal n|>n += 1|>return q * n; def helper(q):|>r = n|>n = 2|>return q * r
        try:|>S|finally:|>S; try:|>S|except Exception:|>S; match N:|>case 1: u = T|>case int(): v = T
    """,
}


def _expand(random, symbol, depth):
    choices = op_cases.cases(GRAMMAR[symbol])
    if depth <= 0:
        choices = choices[:4] if symbol == "S" else [each for each in choices if not _SYMBOL.search(each)]
    if symbol != "S" and random.random() < 0.01:
        return f"({random.choice(ATOMS)})"
    lines = []
    for line in random.choice(choices).split("|"):
        text = _SYMBOL.sub(lambda match: _expand(random, match[0], depth - random.choice([1, 2])), line.lstrip(">"))
        lines += ["    " * line.startswith(">") + each for each in text.split("\n")]
    return "\n".join(lines) if symbol == "S" else f"({lines[0]})"


_SYMBOL = re.compile(r"(?<![\w.])[TNLCS]\b")


def program(random):
    """Statements over tensors, numbers and lists."""
    lines = ["u, v, n, ls, helper = x * 2, y + 1, k - 1, [s, 1], torch.cos"]
    lines += [line for _ in range(random.randint(1, 3)) for line in _expand(random, "S", 3).split("\n")]
    return HEADER + "".join(f"    {line}\n" for line in [*lines, "return u, v, x * n, [x * i for i in ls]"])


def _arguments(numbers):
    s, k = numbers
    generator = torch.Generator().manual_seed(0)
    shapes = (7, 5), (5, 12), (7, 12), (12,), (), (0, 12)
    a, b, y, w, z, e = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    return a, b, (y, s, w, torch.tensor([3, 0, 11, 5, 3, 7, 1]), k, y > 0, z, e, None, [k, 0, s], {"a": k, "b": 2})


def _outcome(run, errors):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return run()
    except errors as error:
        return error


CALLS = (0.75, 3), (-2.0, 1)  # the numbers `s` and `k`


def _function(source):
    return _outcome(lambda: evtc.epilogue(source).function, evtc.EvtcError)


def eager_runs(source):
    """Whether it returns tensors in both calls. A huge number or an endless loop could keep eager for ever."""
    fn, lines = _function(source), iter(range(2000))

    def trace(frame, event, _):
        if frame.f_code.co_filename == fn.__code__.co_filename:
            next(lines)
            return trace

    if isinstance(fn, Exception) or any(number in source for number in op_cases.cases(EXTREMES)):
        return False
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        results = [_outcome(partial(fn, a @ b, *args), Exception) for a, b, args in map(_arguments, CALLS)]
    finally:
        sys.settrace(before)
    return all(map(torch.is_tensor, tree_leaves(results)))


def compare(source, wrap=lambda fn: fn):
    """For each call: "compared", "refused", "raises" (as eager does), or "answers" (where eager raises)."""
    fn = _function(source)
    for a, b, args in map(_arguments, CALLS):
        errors = evtc.EvtcError, RuntimeError, IndexError  # the last two for what depends on a tensor's values
        got = fn if isinstance(fn, Exception) else _outcome(partial(evtc.gemm, a, b, wrap(fn), *args), errors)
        if isinstance(got, evtc.EvtcError):
            yield "refused"
            continue
        want = _outcome(partial(fn, a @ b, *args), Exception)
        if isinstance(want, Exception):
            yield "raises" if isinstance(got, Exception) else "answers"
            continue
        assert not isinstance(got, Exception), f"{got!r}\n{source}"
        got, want = (list(filter(torch.is_tensor, tree_leaves(each))) for each in (got, want))
        torch.testing.assert_close(
            got, want, equal_nan=True, rtol=1e-4, atol=1e-5, msg=lambda text: f"{text}\n{source}"
        )
        yield "compared"
