// The block scales of 8-bit operands. Each 128 of K is multiplied alone, and added to the accumulator times its scales.
// A tree says which operands have them:
//   kScaledRows   whether A does
//   kScaledCols   0 if B does not. Else how many of the MMA's neighbouring columns are known to share one
#pragma once
#include "tile.cuh"

namespace evtc {

constexpr int kScaleBlock = 128;

// Those of A, or of one of B's parts: see `Scales` in ir/stage.py.
template <class F>
struct Scales {
  typename F::Access at, lines;

  // The first along K, for a point of the problem. One past the edge takes its neighbour's.
  CUTLASS_DEVICE float const* of(Tile<F> const& tile, int row, int col) const {
    row = min(row, tile.rows() - 1), col = min(col, tile.cols() - 1);
    uint64_t line = lines.offset + tile.batch_offset(lines) + row * lines.row + col * lines.col;
    return tile.template matrix<float const>(at) + row * at.row + col * at.col + line / kScaleBlock * lines.step;
  }
};

template <class Tree>
struct Scaling {
  using F = typename Tree::F;
  static constexpr bool kAny = Tree::kScaledRows || Tree::kScaledCols;
  static constexpr int kRun = Tree::kScaledCols ? Tree::kScaledCols : 256;
  // How many scales one step of a tile has: its rows' first.
  static constexpr int kRows = Tree::kScaledRows ? F::kRows : 0;
  static constexpr int kCount = kRows + (Tree::kScaledCols ? Tree::kParts * F::kCols / kRun : 0);

  // One of them, and how far it is to the next along K.
  struct Cursor {
    float const* first;
    int64_t step;
  };
  static CUTLASS_DEVICE Cursor cursor(typename Tree::Params const& params, Tile<F> const& tile, int number) {
    constexpr bool kInterleaved = Tree::kParts > kOperandsOf<Tree>;
    unsigned col = (number - kRows) * kRun, part = kInterleaved ? col % 2 : col / F::kCols;
    bool is_row = number < kRows;
    auto const& scales = params.scales[is_row ? 0 : Tree::kScaledRows + part];
    col = is_row ? 0 : kInterleaved ? col / 2 : col % F::kCols;
    return {scales.of(tile, tile.row + (is_row ? number : 0), tile.col + col), scales.at.step};
  }
  // The block of K that holds a tile's element k. A share of a split K may run past the end.
  static CUTLASS_DEVICE unsigned block(Tile<F> const& tile, int k) {
    return unsigned(max(min(tile.first_k() + k, tile.end_k() - 1), 0)) / kScaleBlock;
  }
};

}  // namespace evtc
