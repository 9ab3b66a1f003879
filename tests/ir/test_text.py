"""The text form. `test_op_graphs` also reads back the graph of every op."""

import contextlib
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.ir.text import from_text, to_text
from tests.graphs import graph_of


def busy(x, weight, p):
    gate, up = (x / (1 - p)).T.reshape(4, -1).chunk(2, -1)
    return torch.cat([F.dropout(gate, p), up.clamp(-0.0, math.inf) * math.nan]).var(0), weight.long() + torch.arange(3)


def graph_with(name="weight"):
    return graph_of(busy, **{"x": torch.empty(4, 6), name: torch.empty(3), "p": 0.5})


TEXT = to_text(graph_with())


@pytest.mark.parametrize("name", ["weight", "3", "é重み", 'a"b\\', "x]() # y", "a\nreturn %0", "a\u2028b", "", "%x"])
def test_names_stay_text(name):
    graph = graph_with(name)
    assert from_text(to_text(graph)) == graph
    assert to_text(graph).isascii() and to_text(graph).count("\n") == TEXT.count("\n")


def test_the_text_tells_constants_apart():
    constants = [0.0, -0.0, 1, 1.0, True, 0.1, math.nextafter(0.1, 1)]
    texts = {to_text(graph_of(lambda x, c=c: x + c, x=torch.ones(2, dtype=torch.bool))) for c in constants}
    assert len(texts) == len(constants)


def test_a_trace_prints_with_the_users_names_and_reads_back():
    def fn(accum, scale):
        scaled = accum * scale
        return scaled.relu()

    traced = evtc.trace(fn, {"accum": torch.empty(4, 6), "scale": 2.0})
    assert "mul(%accum" in str(traced) and "# scaled, line" in str(traced)
    assert from_text(str(traced)) == traced.graph


X = '%x: float32[2] = input["x"]()\n'


@pytest.mark.parametrize(
    "line",
    [
        "%y: float32[2] = frobnicate(%x)",
        "%y: float32[2] = add(%x)",
        "%y: float32[2] = add(%x, %z)",
        "%y: float32[2] = add(%x, 1)",
        "%y: float32[1] = neg(%x)",
        "%y: int32[2] = neg(%x)",
        "%y: float32[2] = and(%x, %x)",
        "%y: load[2] = cast(%x)",
        "%y: float32[2] = permute[0, 0](%x)",
        "%y: float32[2] = slice[2, 1](%x, 0, 1)",
        "%y: float32[1] = reshape(%x, 1.5)",
        '%y: float32[2] = reduce["median", 0](%x)',
        '%y: float32[0] = scalar("1); exit(")',
        '%y: float32[0] = scalar("1")',
        '%y: float32[2] = input["unlisted"]()',
        '%n: int = host["__import__"](1)\n%y: float32[0] = scalar(%n)',
        "%y: int = size[0](%x)",
        "%x: float32[2] = neg(%x)",
        "%y: float32[0] = scalar(" + "[" * 100_000 + ")",
    ],
    ids=lambda line: line[:50],
)
def test_malformed_text_is_refused(line):
    assert from_text(f"{X}%y: float32[2] = neg(%x)\ninputs %x\nreturn %y").outputs[0].op == "neg"
    with pytest.raises(evtc.EvtcError):
        from_text(f"{X}{line}\ninputs %x\nreturn %y")


def with_other_characters(random):
    start, patch = random.randint(0, len(TEXT)), random.choices('%[](),:="\\ \n#-.019aefint', k=random.randint(0, 4))
    return TEXT[:start] + "".join(patch) + TEXT[start + random.choice([0, 1, random.randint(0, 30)]) :]


TOKENS = re.findall(r'%?[\w.+-]+|"[^"]*"|\s+|.', TEXT)
ODD_TOKENS = [
    *("", "-1", "0", "65", "9" * 30, "9" * 5000, "1e999", "NaN", "true", "null", "[]", "{}", "\u0663", '"\\ud800"'),
    *("complex64", "qint8", "bool", "int", "known", "const", "load", '"pow"', '"lshift"', '"probability"'),
]


def with_other_words(random):
    """`TEXT`, with a few of its words changed, mostly for others of their kind."""
    tokens = TOKENS.copy()
    for place in random.sample([i for i, token in enumerate(tokens) if token[0] not in " \n()[],:="], 2):
        alike = [token for token in TOKENS if token[0] == tokens[place][0]]
        tokens[place] = random.choice(random.choice([alike, alike, ODD_TOKENS, [tokens[place]]]))
    return "".join(tokens)


@pytest.mark.parametrize("damage", [with_other_characters, with_other_words])
def test_damaged_text_gives_an_error_or_a_graph_that_reads_back(damage):
    """Both outcomes are right, and each must come up."""
    graphs = []
    for seed in range(300):
        with contextlib.suppress(evtc.EvtcError):
            graphs.append(from_text(damage(random.Random(seed))))
    assert all(from_text(to_text(graph)) == graph for graph in graphs)
    assert 10 <= len(graphs) < 300
