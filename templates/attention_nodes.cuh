// The visitor nodes that only attention has, and how it walks a tree. To a node, each step is a tile.
#pragma once
#include "staged.cuh"
#include "visit.cuh"

namespace evtc {

// Keeps a value for the kernel to take.
template <class F>
struct Handed : Node<F> {
  Fragment<float> values;

  CUTLASS_DEVICE void visit(Tile<F> const&, Spot, Fragment<float> const& given) { values = given; }
};

// Over all of a row's steps.
template <class F>
struct RowTotal : Node<F> {
  using Sum = Fold<float, Plus>;
  typename F::Access const& access;
  Sum sums[2] = {};

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<float> const& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h) sums[h] = add_row(sums[h], tile, at, h, true, values);
  }
};

template <class F>
CUTLASS_DEVICE void store_for_row(Tile<F> const& tile, typename F::Access const& access, int h, float value) {
  int row = tile.row_of(0, h);
  if (tile.lane() % 4 == 0 && tile.has_row(row)) tile.template matrix<float>(access)[row * access.row] = value;
}

// One value for each column, from contiguous memory. A lane loads one column of each chunk before the MMAs, and the
// warp then shares them through its scratch, laid out so that a thread's eight lie together.
template <class F, class T, int Offset>
struct SharedColumns : Node<F> {
  typename F::Access const& access;
  Bits<T> const* first;
  Bits<T> bits[F::kChunks];

  static CUTLASS_DEVICE Held<T>* slots(Tile<F> const& tile, int chunk, unsigned quarter) {
    return reinterpret_cast<Held<T>*>(tile.scratch() + Offset) + 32 * chunk + 8 * quarter;
  }
  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int chunk = 0; chunk < F::kChunks; ++chunk)
      bits[chunk] = first[unsigned(min(tile.chunk_col(chunk) + tile.lane(), tile.cols() - 1))];
  }
  CUTLASS_DEVICE void begin_pass(Tile<F> const& tile) const {
    unsigned lane = tile.lane();
    __syncwarp();
    CUTLASS_PRAGMA_UNROLL
    for (int chunk = 0; chunk < F::kChunks; ++chunk)
      slots(tile, chunk, lane / 2 % 4)[lane / 8 * 2 + lane % 2] = widen(bit_cast<T>(bits[chunk]));
    __syncwarp();
  }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const& tile, Spot at) const {
    auto mine = read<Vector<Held<T>, 8>>(slots(tile, at.chunk, unsigned(tile.lane()) % 4));
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = mine[i % 8];
    return values;
  }
};

// What these nodes load in `begin_tile` serves every step.
template <class N> constexpr bool kLoadsOnce = false;
template <class F, class T> constexpr bool kLoadsOnce<RowLoad<F, T>> = true;
template <class F, class T> constexpr bool kLoadsOnce<ScalarLoad<F, T>> = true;

// The moments before a head's first step, before each step's MMAs, and after the last step.
template <class N, class F>
CUTLASS_DEVICE void begin_rows(N& node, Tile<F> const& tile) {
  if constexpr (kLoadsOnce<N>) node.begin_tile(tile);
}
template <class F, class T, int Offset>
CUTLASS_DEVICE void begin_rows(SharedColumns<F, T, Offset>& node, Tile<F> const& tile) {
  node.first = opaque(tile.template matrix<Bits<T>>(node.access));
  __builtin_assume(__isGlobal(node.first));
}
template <class N, class F>
CUTLASS_DEVICE void begin_step(N& node, Tile<F> const& tile) {
  if constexpr (!kLoadsOnce<N>) node.begin_tile(tile);
}
template <class N, class F>
CUTLASS_DEVICE void end_rows(N&, Tile<F> const&) {}
template <class F>
CUTLASS_DEVICE void end_rows(RowTotal<F>& node, Tile<F> const& tile) {
  CUTLASS_PRAGMA_UNROLL
  for (int h = 0; h < 2; ++h) store_for_row(tile, node.access, h, merge_lanes<4>(node.sums[h]).result());
}

// Calls `take(chunk)` once the tree has visited each chunk of a step.
template <class Tree, int P, class Take>
CUTLASS_DEVICE void visit_step(Tree& tree, Pass<P> pass, Tile<typename Tree::F>& tile,
                               typename Tree::Product const& product, Take take) {
  tree.each(pass, [&](auto& node) { node.begin_pass(tile); });
  CUTLASS_PRAGMA_UNROLL
  for (int chunk = 0; chunk < Tree::F::kChunks; ++chunk) {
    tree.visit(pass, tile, Spot{chunk, 0}, product.parts(chunk));
    take(chunk);
  }
  tree.each(pass, [&](auto& node) { node.end_pass(tile); });
}

// Calls `run(pass)`. Under a mask, a tree has a second pass, which does without it, for a step that is plain.
template <class Tree, class Run>
CUTLASS_DEVICE void with_pass(bool is_plain, Run run) {
  if constexpr (Tree::kListed)
    if (is_plain) return run(Pass<1>{});
  run(Pass<0>{});
}

}  // namespace evtc
