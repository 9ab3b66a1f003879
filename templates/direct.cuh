// Visitor nodes that move values straight between global memory and registers.
#pragma once
#include "tile.cuh"

namespace evtc {

// The same value at every point of the tile. Loads past an edge read the last element, and their points are dropped.
template <class F, class T>
struct ScalarLoad : Node<F> {
  typename F::Access const& access;
  Bits<T> bits;

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) { bits = *tile.template matrix<Bits<T>>(access); }
  CUTLASS_DEVICE Held<T> visit(Tile<F> const&, Spot) const { return widen(bit_cast<T>(bits)); }
};

// One value for each row.
template <class F, class T>
struct RowLoad : Node<F> {
  typename F::Access const& access;
  Bits<T> bits[2][F::kBlocks];

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * F::kBlocks; ++i) {
      int row = min(tile.row_of(i / 2, i % 2), tile.problem.rows - 1);
      bits[i % 2][i / 2] = tile.template matrix<Bits<T>>(access)[row * access.row];
    }
  }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const&, Spot at) const {
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = widen(bit_cast<T>(pick(bits[i / 8], at.block)));
    return values;
  }
};

// One value for each column, such as a bias. Lane i keeps column i of each chunk, in one register, and shares it.
template <class F, class T>
struct ColumnLoad : Node<F> {
  static_assert(F::kChunkCols == 32);
  typename F::Access const& access;
  Bits<T> bits[F::kChunks];
  Held<T> slots[8];

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int chunk = 0; chunk < F::kChunks; ++chunk) {
      int col = min(tile.chunk_col(chunk) + tile.lane(), tile.problem.cols - 1);
      bits[chunk] = tile.template matrix<Bits<T>>(access)[col * access.col];
    }
  }
  CUTLASS_DEVICE void begin_pass(Tile<F> const&) {
    CUTLASS_PRAGMA_UNROLL
    for (auto& slot : slots) slot = {};  // or a rolled loop keeps them alive through the mainloop
  }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const& tile, Spot at) {
    if (at.block == 0) {
      Held<T> mine = widen(bit_cast<T>(pick(bits, at.chunk)));
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < 8; ++c) slots[c] = shuffle(mine, tile.col_of(0, c) - tile.col);
    }
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = slots[i % 8];
    return values;
  }
};

// Asks L2 for the warp's part of a tile whose columns are contiguous, so that it arrives during the mainloop.
template <class T, class F>
CUTLASS_DEVICE void prefetch_tile(Tile<F> const& tile, typename F::Access const& access) {
  constexpr int kLine = 128 / sizeof(T), kLines = (F::kCols + kLine - 1) / kLine;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < F::kBlocks * ((kLines + 1) / 2); ++i) {
    int row = tile.warp_row(i % F::kBlocks) + tile.lane() / 2, line = i / F::kBlocks * 2 + tile.lane() % 2;
    int col = tile.col + line * kLine;
    if (line < kLines && tile.has_row(row) && tile.has_col(col))
      asm volatile("prefetch.global.L2 [%0];" ::"l"(tile.template matrix<T>(access) + row * access.row + col));
  }
}

enum class Reading { kPlain, kPrefetched, kColumns, kSummed };

// Any strides, `Width` contiguous columns at a time. `kColumns` has a row stride of 0; `kSummed` is split-K's sum.
template <class F, class T, int Width, Reading Kind>
struct DirectLoad : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) {
    if constexpr (Kind == Reading::kPrefetched) prefetch_tile<T>(tile, access);
  }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const& tile, Spot at) const {
    auto values = term(tile, at, tile.template matrix<T>(access));
    if constexpr (Kind == Reading::kSummed) {
#pragma unroll 2
      for (int t = 1; t < int(access.terms); ++t) {
        auto more = term(tile, at, tile.template matrix<T>(access) + t * access.step);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 16; ++i) values[i] += more[i];
      }
    }
    return values;
  }

  CUTLASS_DEVICE Fragment<Held<T>> term(Tile<F> const& tile, Spot at, T const* matrix) const {
    constexpr int kDistinct = Kind == Reading::kColumns ? 8 : 16;
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kDistinct; i += Width) {
      int row = Kind == Reading::kColumns ? 0 : min(tile.row_of(at.block, i / 8), tile.problem.rows - 1);
      int col = min(tile.col_of(at.chunk, i % 8), tile.problem.cols - Width);
      auto run = read<Vector<T, Width>>(matrix + row * access.row + (Width > 1 ? col : col * access.col));
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Width; ++e)
        values[i + e] = widen(Pair<T>{run[e / 2 * 2], run[Width > 1 ? e | 1 : 0]})[e % 2];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = kDistinct; i < 16; ++i) values[i] = values[i - 8];
    return values;
  }
};

// Point i of a fragment, from `distance` elements past its access. That is the same for `Width` contiguous columns,
// which are loaded when the first is asked for. If it is `ByRow`, a whole row has one value.
template <class F, class T, int Width, bool ByRow>
struct Lookup : Node<F> {
  typename F::Access const& access;
  Vector<T, Width> run;

  CUTLASS_DEVICE Held<T> visit(Tile<F> const& tile, Spot at, int i, int64_t distance) {
    int e = i % Width;
    if (ByRow ? i % 8 == 0 : e == 0) {
      int row = min(tile.row_of(at.block, i / 8), tile.problem.rows - 1);
      int col = min(tile.col_of(at.chunk, i % 8), tile.problem.cols - Width);
      T const* first = tile.template matrix<T>(access) + row * access.row + (Width > 1 ? col : col * access.col);
      run = read<Vector<T, Width>>(first + distance);
    }
    return widen(Pair<T>{run[e / 2 * 2], run[Width > 1 ? e | 1 : 0]})[e % 2];
  }
};

template <class F, class T, int Width>
struct DirectStore : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Held<T>> const& values) const {
    Vector<T, 16> rounded;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += 2) {
      Pair<T> pair = narrow<T>(values[i], values[i + 1]);
      rounded[i] = pair[0], rounded[i + 1] = pair[1];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += Width) {
      int row = tile.row_of(at.block, i / 8), col = tile.col_of(at.chunk, i % 8);
      Vector<T, Width> run;
      CUTLASS_PRAGMA_UNROLL
      for (int e = 0; e < Width; ++e) run[e] = rounded[i + e];
      T* to = tile.template matrix<T>(access) + row * access.row + (Width > 1 ? col : col * access.col);
      write_if(tile.has_row(row) && tile.has_col(col), to, run);
    }
  }
};

// Writes each row's first value.
template <class F, class T>
struct RowStore : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Held<T>> const& values) const {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h) {
      int row = tile.row_of(at.block, h);
      if (tile.col_of(at.chunk, 0) == (F::kChunks ? 0 : tile.col) && tile.has_row(row))
        write(tile.template matrix<T>(access) + row * access.row, narrow<T>(values[8 * h]));
    }
  }
};

}  // namespace evtc
