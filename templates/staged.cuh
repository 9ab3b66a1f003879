// Visitor nodes that move an MMA tile's fragments through a warp's own shared memory, so that global memory sees
// wide transactions and no warp waits for another.
#pragma once
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "direct.cuh"

namespace evtc {

constexpr bool kHasStmatrix = __CUDA_ARCH__ == 900;

// Copies 16 bytes, or writes zeros.
CUTLASS_DEVICE void copy_async_if(bool wanted, void* to, void const* from) {
  using Unit = cute::uint128_t;
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>::copy(*static_cast<Unit const*>(from), *static_cast<Unit*>(to), wanted);
}

// One warp's fragment, 16 rows by 32 columns, swizzled as TMA swizzles rows of this length.
template <class T>
struct Slot {
  static constexpr int kRowBytes = 32 * sizeof(T), kBytes = 16 * kRowBytes;
  static constexpr int kUnits = kRowBytes / 16, kUnitCols = 16 / sizeof(T);  // a unit is 16 bytes
  static_assert(kRowBytes <= 128);
  char* memory;

  CUTLASS_DEVICE char* at(unsigned row, unsigned col) const {
    return memory + row * kRowBytes + (col * unsigned(sizeof(T)) ^ row * kRowBytes / 128 % kUnits * 16);
  }
  CUTLASS_DEVICE char* pair_at(int i) const {
    unsigned lane = threadIdx.x % 32;
    return at(i / 8 * 8 + lane / 4, i % 8 * 4 + lane % 4 * 2);
  }
  // The row that this lane names to `ldmatrix` or `stmatrix`, for 16 of the columns.
  CUTLASS_DEVICE cute::uint128_t& matrix_row(int half) const {
    unsigned lane = threadIdx.x % 32;
    return *reinterpret_cast<cute::uint128_t*>(at(lane % 16, half * 16 + lane / 16 * 8));
  }

  struct Rounded { Bits<Pair<T>> pairs[8]; };

  CUTLASS_DEVICE Rounded load() const {
    Rounded rounded;
    auto& pairs = rounded.pairs;
    if constexpr (sizeof(T) == 2) {
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(0), pairs[0], pairs[4], pairs[1], pairs[5]);
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(1), pairs[2], pairs[6], pairs[3], pairs[7]);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int p = 0; p < 8; ++p) pairs[p] = read<Bits<Pair<T>>>(pair_at(2 * p));
    }
    return rounded;
  }

  static CUTLASS_DEVICE Fragment<Held<T>> widened(Rounded const& rounded) {
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = widen(bit_cast<Pair<T>>(rounded.pairs[i / 2]))[i % 2];
    return values;
  }

  static CUTLASS_DEVICE Rounded round(Fragment<Held<T>> const& values) {
    Rounded rounded;
    CUTLASS_PRAGMA_UNROLL
    for (int p = 0; p < 8; ++p)
      rounded.pairs[p] = bit_cast<Bits<Pair<T>>>(narrow<T>(values[2 * p], values[2 * p + 1]));
    return rounded;
  }

  CUTLASS_DEVICE void store(Rounded const& rounded) const {
    auto const& pairs = rounded.pairs;
    if constexpr (sizeof(T) == 2 && kHasStmatrix) {
      cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[4], pairs[1], pairs[5], matrix_row(0));
      cute::SM90_U32x4_STSM_N::copy(pairs[2], pairs[6], pairs[3], pairs[7], matrix_row(1));
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int p = 0; p < 8; ++p) write(pair_at(2 * p), pairs[p]);
    }
  }
};

// A full tensor whose rows are whole, aligned units. `Depth` fragments are in flight, the first during the mainloop.
// The tree has `Peers` such nodes, all in one pass, and `cp.async` counts their copies together.
template <class F, class T, int Offset, int Depth, int Peers>
struct StagedLoad : Node<F> {
  using S = Slot<T>;
  typename F::Access const& access;
  T const* mine;  // this lane's first unit
  int rows_left, cols_left;

  CUTLASS_DEVICE S slot(Tile<F> const& tile, unsigned fragment) const {
    return {tile.scratch() + Offset + fragment % Depth * S::kBytes};
  }
  CUTLASS_DEVICE void fetch(Tile<F> const& tile, unsigned fragment) const {
    int col = fragment / F::kBlocks * 32;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += 32 / S::kUnits) {
      int row = fragment % F::kBlocks * F::kBlockRows + i;
      char* to = slot(tile, fragment).at(i + tile.lane() / S::kUnits, tile.lane() % S::kUnits * S::kUnitCols);
      copy_async_if(row < rows_left && col < cols_left, to, mine + row * access.row + col);
    }
    cute::cp_async_fence();
  }

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) {
    int row = tile.warp_row(0) + tile.lane() / S::kUnits, col = tile.col + tile.lane() % S::kUnits * S::kUnitCols;
    mine = opaque(tile.template matrix<T>(access) + row * access.row + col);
    rows_left = tile.rows() - row, cols_left = min(tile.problem.cols, tile.col + F::kCols) - col;
    CUTLASS_PRAGMA_UNROLL
    for (int fragment = 0; fragment < Depth; ++fragment) fetch(tile, fragment);
  }
  CUTLASS_DEVICE void begin_pass(Tile<F> const&) const { cute::cp_async_wait<0>(); }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const& tile, Spot at) const {
    int fragment = at.chunk * F::kBlocks + at.block;
    cute::cp_async_wait<Depth * Peers - 1>();
    __syncwarp();
    auto values = S::widened(slot(tile, fragment).load());
    __syncwarp();
    fetch(tile, fragment + Depth);
    return values;
  }
  // Zeros for fragments past the end are still on their way, to slots that the next tile will use.
  CUTLASS_DEVICE void end_pass(Tile<F> const&) const {
    cute::cp_async_wait<0>();
    __syncwarp();
  }
};

// No loop, since nvcc 13.0 can hang on one that steps a pointer. Indexing instead makes a misaligned GEMM 30% slower.
template <int I, int Width, class T>
CUTLASS_DEVICE void drain_rows(Slot<T> slot, int r, int c, int rows_left, T* to, int64_t step) {
  write_if(I < rows_left, to, read<Bits<Vector<T, Width>>>(slot.at(r + I, c)));
  if constexpr (I + Width < 16) drain_rows<I + Width, Width>(slot, r, c, rows_left, to + step, step);
}

// Writes a slot to contiguous rows: 16 bytes to a lane if `Wide`, and otherwise a row to an instruction.
template <bool Wide, class T, class F>
CUTLASS_DEVICE void drain(Slot<T> slot, Tile<F> const& tile, Spot at, typename F::Access const& access) {
  constexpr int kWidth = Wide ? Slot<T>::kUnitCols : 1, kRowLanes = 32 / kWidth;
  int r = tile.lane() / kRowLanes, c = tile.lane() % kRowLanes * kWidth;
  int row = tile.warp_row(at.block) + r, col = tile.chunk_col(at.chunk) + c;
  int rows_left = tile.has_col(col) ? tile.rows() - row : 0;
  T* to = tile.template matrix<T>(access) + row * access.row + col;
  drain_rows<0, kWidth>(slot, r, c, rows_left, to, kWidth * access.row);
}

template <class F, class T, int Offset, bool Wide>
struct StagedStore : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Held<T>> const& values) const {
    Slot<T> slot{tile.scratch() + Offset};
    auto rounded = Slot<T>::round(values);
    __syncwarp();
    slot.store(rounded);
    __syncwarp();
    drain<Wide>(slot, tile, at, access);
  }
};

// For 16 bits, where it is a column that is contiguous, in whole and aligned units. Each leaves as one sector.
template <class F, class T, int Offset>
struct TransposedStore : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Held<T>> const& values) const {
    auto* units = reinterpret_cast<cute::uint128_t*>(tile.scratch() + Offset);
    auto rounded = Slot<T>::round(values);
    auto const& pairs = rounded.pairs;
    unsigned lane = tile.lane();
    __syncwarp();
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[4], pairs[1], pairs[5], units[lane]);
    cute::SM90_U16x8_STSM_T::copy(pairs[2], pairs[6], pairs[3], pairs[7], units[32 + lane]);
    __syncwarp();
    int row = tile.warp_row(at.block) + lane % 2 * 8, col = tile.chunk_col(at.chunk) + lane / 2;
    T* to = tile.template matrix<T>(access) + row + col * access.col;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half, col += 16) {
      auto* unit = units + 32 * half + lane / 16 * 16 + lane % 2 * 8 + lane / 2 % 8;
      write_if(tile.has_row(row) && tile.has_col(col), to + half * 16 * access.col, read<Bits<Vector<T, 8>>>(unit));
    }
  }
};

}  // namespace evtc
