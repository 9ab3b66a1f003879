// Visitor nodes that reduce a tile: in registers, then across lanes, then across warps, always in the same order.
// `R` is one of reducers.cuh. `Offset` places a node's part of each warp's scratch.
#pragma once
#include "reducers.cuh"
#include "tile.cuh"

namespace evtc {

// Every lane of each group of `Lanes` gets the group's total, bit for bit the same.
template <int Lanes, class R>
CUTLASS_DEVICE R merge_lanes(R state) {
  int lane = threadIdx.x % 32;
  CUTLASS_PRAGMA_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) state = state.merge(shuffle(state, lane ^ distance));
  return R::kOutputs > 1 ? shuffle(state, lane / Lanes * Lanes) : state;  // Chan's formula is not symmetric
}

// Merges entry `index` of every warp's scratch.
template <class R, int Offset, class F>
CUTLASS_DEVICE R merge_warps(Tile<F> const& tile, int index) {
  R state = reinterpret_cast<R*>(tile.scratch(0) + Offset)[index];
  CUTLASS_PRAGMA_UNROLL
  for (int warp = 1; warp < F::kWarps; ++warp)
    state = state.merge(reinterpret_cast<R*>(tile.scratch(warp) + Offset)[index]);
  return state;
}

template <class T, class F, class R>
CUTLASS_DEVICE void write_partial(Tile<F> const& tile, typename F::Access const* to, int row, int col, R state) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < R::kOutputs; ++i)
    write(tile.template matrix<T>(to[i]) + row * to[i].row + col * to[i].col, narrow<T>(state.output(i)));
}

// Adds row h of a fragment. `Inside` says that the tensor has all of its columns.
template <bool Inside = false, class F, class R>
CUTLASS_DEVICE R add_row(R state, Tile<F> const& tile, Spot at, int h, bool wanted,
                         Fragment<typename R::Value> const& values) {
  typename R::Value row[8];
  bool valid[8];
  CUTLASS_PRAGMA_UNROLL
  for (int c = 0; c < 8; ++c)
    row[c] = values[8 * h + c], valid[c] = wanted && (Inside || tile.has_col(tile.col_of(at.chunk, c)));
  return state.add(row, valid);
}

// Over the tile's columns. Later passes read the results.
template <class F, class R, int Offset>
struct RowReduce : Node<F> {
  using Value = typename R::Value;
  R states[2][F::kBlocks];
  Value results[2][F::kBlocks];

  CUTLASS_DEVICE void begin_pass(Tile<F> const&) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * F::kBlocks; ++i) states[i % 2][i / 2] = R::empty();
  }
  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Value> const& values) {
    // Beside MMAs every instruction counts, so a reduction is worth a copy without the masks.
    if (F::kLanes == 4 && tile.has_col(tile.chunk_col(at.chunk) + F::kChunkCols - 1))
      add<true>(tile, at, values);
    else
      add<false>(tile, at, values);
  }
  template <bool Inside>
  CUTLASS_DEVICE void add(Tile<F> const& tile, Spot at, Fragment<Value> const& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h)
      put(states[h], at.block, add_row<Inside>(pick(states[h], at.block), tile, at, h, true, values));
  }
  CUTLASS_DEVICE void end_pass(Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * F::kBlocks; ++i) {
      R& state = states[i % 2][i / 2];
      state = merge_lanes<F::kWarpLanes>(state);
      if (F::kLanes > 32 && tile.lane() == 0) reinterpret_cast<R*>(tile.scratch() + Offset)[i] = state;
    }
    if constexpr (F::kLanes > 32) sync_tile<F::kThreads>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * F::kBlocks; ++i) {
      if constexpr (F::kLanes > 32) states[i % 2][i / 2] = merge_warps<R, Offset>(tile, i);
      results[i % 2][i / 2] = states[i % 2][i / 2].result();
    }
  }
  CUTLASS_DEVICE Fragment<Value> visit(Tile<F> const&, Spot at) const {
    Fragment<Value> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = pick(results[i / 8], at.block);
    return values;
  }
};

template <class F>
CUTLASS_DEVICE int tile_number_n(Tile<F> const& tile) { return F::kCols ? tile.col / max(F::kCols, 1) : 0; }

// Over the tile's columns, written for a later kernel to finish.
template <class F, class R, int Offset, class T>
struct RowPartial : RowReduce<F, R, Offset> {
  typename F::Access const* to;

  CUTLASS_DEVICE void end_pass(Tile<F> const& tile) {
    RowReduce<F, R, Offset>::end_pass(tile);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * F::kBlocks; ++i) {
      int row = tile.row_of(i / 2, i % 2);
      if (threadIdx.x % F::kLanes == 0 && tile.has_row(row))
        write_partial<T>(tile, to, row, tile_number_n(tile), this->states[i % 2][i / 2]);
    }
  }
};

// Over the tile's rows.
template <class F, class R, int Offset, class T>
struct ColumnPartial : Node<F> {
  static_assert(F::kLanes == 4 && F::kChunks > 0);
  typename F::Access const* to;
  R states[8];
  int chunk;  // that they are of

  CUTLASS_DEVICE void begin_pass(Tile<F> const&) {
    CUTLASS_PRAGMA_UNROLL
    for (R& state : states) state = R::empty();
  }
  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<typename R::Value> const& values) {
    // Done here, the last chunk's shuffles hide among this fragment's arithmetic.
    if (at.block == 0 && at.chunk > 0) merge_rows(tile);
    chunk = at.chunk;
    bool valid[2] = {tile.has_row(tile.row_of(at.block, 0)), tile.has_row(tile.row_of(at.block, 1))};
    CUTLASS_PRAGMA_UNROLL
    for (int c = 0; c < 8; ++c) {
      typename R::Value column[2] = {values[c], values[8 + c]};
      states[c] = states[c].add(column, valid);
    }
  }
  // Eight lanes hold the same eight columns. In each round a lane hands half of its columns to a partner, so seven
  // shuffles leave each lane with one column's total.
  CUTLASS_DEVICE void merge_rows(Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int half = 4; half > 0; half /= 2) {
      bool upper = tile.lane() & 4 * half;
      CUTLASS_PRAGMA_UNROLL
      for (int c = 0; c < half; ++c) {
        R low = states[c], high = states[c + half], kept = upper ? high : low, given = upper ? low : high;
        states[c] = kept.merge(shuffle(given, tile.lane() ^ 4 * half));
      }
    }
    reinterpret_cast<R*>(tile.scratch() + Offset)[tile.col_of(chunk, tile.lane() / 4) - tile.col] = states[0];
    begin_pass(tile);
  }
  CUTLASS_DEVICE void end_pass(Tile<F> const& tile) {
    merge_rows(tile);
    sync_tile<F::kThreads>();
    for (int c = tile.thread(); c < F::kCols; c += F::kThreads) {
      if (tile.has_row(tile.row) && tile.has_col(tile.col + c))
        write_partial<T>(tile, to, tile.row / F::kRows, tile.col + c, merge_warps<R, Offset>(tile, c));
    }
    sync_tile<F::kThreads>();
  }
};

// The same in a tile of whole rows, whose columns are too many to keep, so each chunk's are written at once.
template <class F, class R, int Offset, class T>
struct ChunkPartial : Node<F> {
  static_assert(F::kLanes <= 32 && F::kBlocks == 1);
  typename F::Access const* to;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<typename R::Value> const& values) {
    int first = at.chunk % 2 * F::kChunkCols;  // chunks take turns at two buffers, so one barrier is enough
    bool valid[2] = {tile.has_row(tile.row_of(0, 0)), tile.has_row(tile.row_of(0, 1))};
    CUTLASS_PRAGMA_UNROLL
    for (int c = 0; c < 8; ++c) {
      typename R::Value column[2] = {values[c], values[8 + c]};
      R state = R::empty().add(column, valid);
      CUTLASS_PRAGMA_UNROLL
      for (int distance = F::kLanes; distance < 32; distance *= 2)
        state = state.merge(shuffle(state, tile.lane() ^ distance));
      if (tile.lane() < F::kLanes) reinterpret_cast<R*>(tile.scratch() + Offset)[first + tile.col_of(0, c)] = state;
    }
    sync_tile<F::kThreads>();
    int c = tile.thread(), col = tile.chunk_col(at.chunk) + c;
    if (c < F::kChunkCols && tile.has_col(col))
      write_partial<T>(tile, to, tile.row / F::kRows, col, merge_warps<R, Offset>(tile, first + c));
  }
};

// Over the whole tile.
template <class F, class R, int Offset, class T>
struct TilePartial : Node<F> {
  typename F::Access const* to;
  R state;

  CUTLASS_DEVICE void begin_pass(Tile<F> const&) { state = R::empty(); }
  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<typename R::Value> const& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h) state = add_row(state, tile, at, h, tile.has_row(tile.row_of(at.block, h)), values);
  }
  CUTLASS_DEVICE void end_pass(Tile<F> const& tile) {
    state = merge_lanes<32>(state);
    if (tile.lane() == 0) *reinterpret_cast<R*>(tile.scratch() + Offset) = state;
    sync_tile<F::kThreads>();
    if (tile.thread() == 0 && tile.has_row(tile.row))
      write_partial<T>(tile, to, tile.row / F::kRows, tile_number_n(tile), merge_warps<R, Offset>(tile, 0));
    sync_tile<F::kThreads>();
  }
};

}  // namespace evtc
