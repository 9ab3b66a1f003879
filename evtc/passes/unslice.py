"""Joins the gradients of a tensor's slices. Slices that do not overlap make one cat, with zeros only in the gaps."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from evtc.ir import build
from evtc.ir.node import Node
from evtc.ir.shapes import Shape


class Piece(NamedTuple):
    """The gradient of elements `start + step * i` along `dim`."""

    dim: int
    start: int
    length: int
    step: int
    gradient: Node


def known_sizes(shape: Iterable[int]) -> list[Node]:
    return [build.known(n) for n in shape]


def zeros(shape: Shape, dtype: torch.dtype) -> Node:
    return build.expand(build.scalar(0.0, dtype), known_sizes(shape))


def unslice(pieces: Iterable[Piece], shape: Shape) -> Iterator[Node]:
    """Tensors of the whole shape whose sum is the gradient."""
    by_dim = defaultdict(list)
    for piece in pieces:
        if piece.length:
            by_dim[piece.dim].append(_ascending(piece))
    for dim, along in by_dim.items():
        for layer in _layers(_added(_interleaved(_added(along), shape))):
            yield _joined(layer, shape, dim)


def _ascending(piece: Piece) -> Piece:
    dim, start, length, step, g = piece
    if length == 1:
        return piece._replace(step=1)
    if step > 0:
        return piece
    flipped = build.slice_(g, dim, build.known(length - 1), build.known(length), -1)
    return Piece(dim, start + step * (length - 1), length, -step, flipped)


def _added(pieces: Iterable[Piece]) -> list[Piece]:
    """With those of the same elements as one."""
    found: dict[object, Piece] = {}
    for piece in pieces:
        same = found.get(piece[:-1])
        found[piece[:-1]] = piece._replace(gradient=build.pointwise("add", same[-1], piece[-1])) if same else piece
    return list(found.values())


def _interleaved(pieces: Iterable[Piece], shape: Shape) -> Iterator[Piece]:
    """Each with a step of 1. Those that alternate over one range are stacked."""
    ranges = defaultdict(list)
    for piece in pieces:
        if piece.step == 1:
            yield piece
        else:
            ranges[piece.dim, piece.start - piece.start % piece.step, piece.length, piece.step].append(piece)
    for (dim, start, length, step), members in ranges.items():
        before, after = shape[:dim], shape[dim + 1 :]
        one = known_sizes((*before, length, 1, *after))
        phases = [Piece(dim + 1, each.start - start, 1, 1, build.reshape(each.gradient, one)) for each in members]
        stack = _joined(phases, (*before, length, step, *after), dim + 1)
        g, span = build.reshape(stack, known_sizes((*before, length * step, *after))), length * step
        if start + span > shape[dim]:
            span = shape[dim] - start
            g = build.slice_(g, dim, 0, build.known(span))
        yield Piece(dim, start, span, 1, g)


def _layers(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """The fewest sets in which no two overlap."""
    layers: list[list[Piece]] = []
    ends: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if ends and ends[0][0] <= piece.start:
            number = heapq.heappop(ends)[1]
        else:
            number = len(layers)
            layers.append([])
        layers[number].append(piece)
        heapq.heappush(ends, (piece.start + piece.length, number))
    return layers


def _joined(pieces: Sequence[Piece], shape: Shape, dim: int) -> Node:
    def gap(length: int) -> list[Node]:
        return [zeros((*shape[:dim], length, *shape[dim + 1 :]), pieces[0].gradient.dtype)] if length else []

    parts, end = [], 0
    for piece in sorted(pieces, key=lambda piece: piece.start):
        parts += [*gap(piece.start - end), piece.gradient]
        end = piece.start + piece.length
    parts += gap(shape[dim] - end)
    return build.cat(parts, dim) if len(parts) > 1 else parts[0]
