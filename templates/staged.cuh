// Visitor nodes that move an MMA tile's fragments through a warp's own shared memory, so that global memory sees
// wide transactions and no warp waits for another.
#pragma once
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "direct.cuh"

namespace evtc {

constexpr bool kHasStmatrix = __CUDA_ARCH__ == 900;

// Copies 16 bytes, of which only the first `bytes` are read; the rest become zeros. CUTLASS's atom reads all or none.
CUTLASS_DEVICE void copy_async(void* to, void const* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
               "l"(from), "r"(bytes) : "memory");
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

  CUTLASS_DEVICE Fragment<Held<T>> load() const {
    Bits<Pair<T>> pairs[8];
    if constexpr (sizeof(T) == 2) {
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(0), pairs[0], pairs[4], pairs[1], pairs[5]);
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(1), pairs[2], pairs[6], pairs[3], pairs[7]);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int p = 0; p < 8; ++p) pairs[p] = read<Bits<Pair<T>>>(pair_at(2 * p));
    }
    Fragment<Held<T>> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = widen(bit_cast<Pair<T>>(pairs[i / 2])[i % 2]);
    return values;
  }

  struct Rounded { Bits<Pair<T>> pairs[8]; };

  static CUTLASS_DEVICE Rounded round(Fragment<Held<T>> const& values) {
    Rounded rounded;
    CUTLASS_PRAGMA_UNROLL
    for (int p = 0; p < 8; ++p) rounded.pairs[p] = bit_cast<Bits<Pair<T>>>(narrow<T>(values[2 * p], values[2 * p + 1]));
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

// A full tensor with aligned, contiguous rows. `Depth` fragments are in flight, the first of them during the mainloop.
// The tree has `Peers` such nodes, all in one pass, and `cp.async` counts their copies together.
template <class F, class T, int Offset, int Depth, int Peers>
struct StagedLoad : Node<F> {
  using S = Slot<T>;
  static constexpr int kFragments = F::kChunks * F::kBlocks;
  typename F::Access const& access;

  CUTLASS_DEVICE S slot(Tile<F> const& tile, int fragment) const {
    return {tile.scratch() + Offset + unsigned(fragment) % Depth * S::kBytes};
  }
  CUTLASS_DEVICE void fetch(Tile<F> const& tile, int fragment) const {
    if (fragment < kFragments) {
      int c = tile.lane() % S::kUnits * S::kUnitCols, col = tile.chunk_col(fragment / F::kBlocks) + c;
      int bytes = min(max(tile.problem.cols - col, 0), S::kUnitCols) * sizeof(T);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; i += 32 / S::kUnits) {
        int r = i + tile.lane() / S::kUnits, row = min(tile.warp_row(fragment % F::kBlocks) + r, tile.problem.rows - 1);
        copy_async(slot(tile, fragment).at(r, c), tile.template matrix<T>(access) + row * access.row + col, bytes);
      }
    }
    cute::cp_async_fence();
  }

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) const {
    CUTLASS_PRAGMA_UNROLL
    for (int fragment = 0; fragment < Depth; ++fragment) fetch(tile, fragment);
    if constexpr (Depth < kFragments) prefetch_tile<T>(tile, access);
  }
  CUTLASS_DEVICE void begin_pass(Tile<F> const&) const { cute::cp_async_wait<0>(); }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F> const& tile, Spot at) const {
    int fragment = at.chunk * F::kBlocks + at.block;
    cute::cp_async_wait<Depth * Peers - 1>();
    __syncwarp();
    auto values = slot(tile, fragment).load();
    __syncwarp();
    fetch(tile, fragment + Depth);
    return values;
  }
  // A tile at the edge may end early, with copies still on their way to slots that the next tile will use.
  CUTLASS_DEVICE void end_pass(Tile<F> const&) const {
    cute::cp_async_wait<0>();
    __syncwarp();
  }
};

// A full tensor with contiguous rows, written 16 bytes to a lane if `Wide`, and otherwise a row to an instruction.
template <class F, class T, int Offset, bool Wide>
struct StagedStore : Node<F> {
  using S = Slot<T>;
  static constexpr int kWidth = Wide ? S::kUnitCols : 1, kRowLanes = 32 / kWidth;
  typename F::Access const& access;

  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<Held<T>> const& values) const {
    S slot{tile.scratch() + Offset};
    auto rounded = S::round(values);
    __syncwarp();
    slot.store(rounded);
    __syncwarp();
    int r = tile.lane() / kRowLanes, c = tile.lane() % kRowLanes * kWidth;
    int row = tile.warp_row(at.block) + r, col = tile.chunk_col(at.chunk) + c;
    int rows_left = tile.has_col(col) ? tile.problem.rows - row : 0;
    T* to = tile.template matrix<T>(access) + row * access.row + col;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += kWidth, to += kWidth * access.row) {
      auto run = read<Bits<Vector<T, kWidth>>>(slot.at(r + i, c));
      if (i < rows_left) write(to, run);
    }
  }
};

}  // namespace evtc
