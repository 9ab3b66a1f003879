// Visitor nodes that need only a point's coordinates.
#pragma once
#include "tile.cuh"

namespace evtc {

template <class F>
CUTLASS_DEVICE int64_t row_index(Tile<F> const& tile, typename F::Access const& access, int block, int h) {
  return access.offset + tile.batch_offset(access) + tile.row_of(block, h) * access.row;
}

// `Int` is int where every index of the segment, its tiles' padding aside, fits one. The steps from one row and from
// one column to the next are constants where they are 0 or 1, and otherwise -1.
template <class F, class Int, int RowStep, int ColStep>
struct Index : Node<F> {
  typename F::Access const& access;

  CUTLASS_DEVICE Fragment<int64_t> visit(Tile<F> const& tile, Spot at) const {
    Fragment<int64_t> values;
    int64_t first = access.offset + tile.batch_offset(access);
    int64_t row = RowStep < 0 ? access.row : RowStep, col = ColStep < 0 ? access.col : ColStep;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i)
      values[i] = Int(first + tile.row_of(at.block, i / 8) * row + tile.col_of(at.chunk, i % 8) * col);
    return values;
  }
};

// Where the tile's group starts, or ends.
template <class F, bool End>
struct Bound : Node<F> {
  CUTLASS_DEVICE int64_t visit(Tile<F> const& tile, Spot) const { return End ? tile.span.end : tile.span.begin; }
};

// Stops the kernel if a point inside the tensor has a fault. A tile's padding may hold anything. Only a kernel
// without MMAs `Explains`: a call anywhere in one that has `wgmma` makes ptxas run them one at a time.
template <class F, bool Explains>
struct Assert : Node<F> {
  CUTLASS_DEVICE void visit(Tile<F> const& tile, Spot at, Fragment<bool> const& faults) const {
    bool failed = false;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i)
      failed |= faults[i] & tile.has_row(tile.row_of(at.block, i / 8)) & tile.has_col(tile.col_of(at.chunk, i % 8));
    if (!failed) return;
    if constexpr (Explains)
      __assertfail("indices and probabilities are in range, and no integer divisor is 0", "evtc", 0, "epilogue", 1);
    __trap();
  }
};

constexpr uint32_t kGolden = 0x9E3779B9u;

// Philox2x32-10. ir/philox.py is the same in PyTorch, and says which indices a counter serves.
CUTLASS_DEVICE uint2 philox(uint64_t counter, uint32_t key) {
  uint2 x = {uint32_t(counter), uint32_t(counter >> 32)};
  CUTLASS_PRAGMA_UNROLL
  for (int round = 0; round < 10; ++round, key += kGolden) {
    uint64_t product = uint64_t(x.x) * 0xD256D193u;
    x = {uint32_t(product >> 32) ^ key ^ x.y, uint32_t(product)};
  }
  return x;
}

// A number in [0, 1), made of the first 24 bits. Dropout only compares it with a scalar, which needs no conversion.
struct Random {
  uint32_t bits;

  CUTLASS_DEVICE operator float() const { return float(bits >> 8) * 0x1p-24f; }
  CUTLASS_DEVICE bool below(float limit) const {
    // Behind `||`, the conversion would be done again for every element.
    return (limit > 1.f - 0x1p-24f) | (bits < __float2uint_ru(limit * 0x1p24f) << 8);
  }
};

// Each row's indices run on from a multiple of `Aligned`: 16, where a thread's columns are an MMA's, or else 2 or 1.
template <class F, int Site, int Aligned>
struct Uniform : Node<F> {
  typename F::Access const& access;
  uint64_t first, start;
  uint32_t key;

  static CUTLASS_DEVICE uint64_t counter(uint64_t index) { return index / 16 * 4 + index / 2 % 4; }

  CUTLASS_DEVICE void begin_tile(Tile<F> const&) {
    auto seed = reinterpret_cast<uint64_t const*>(access.data);
    first = seed[0], key = uint32_t(seed[access.step]);
  }

  CUTLASS_DEVICE void begin_pass(Tile<F> const& tile) {
    key = shuffle(key, 0);  // so that the round keys are uniform registers
    start = first + (uint64_t(Site) << 48);
    if constexpr (Aligned == 16) start = opaque(start + counter(row_index(tile, access, 0, 0) + tile.col_of(0, 0)));
  }

  CUTLASS_DEVICE Fragment<Random> visit(Tile<F> const& tile, Spot at) const {
    Fragment<Random> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += Aligned == 16 ? 4 : Aligned) {
      if constexpr (Aligned == 16) {
        int rows = at.block * F::kBlockRows + i / 8 * F::kHalfRows;
        uint2 bits = philox(start + (rows * (access.row >> 2) + at.chunk * (F::kChunkCols / 4)) + i % 8, key);
        values[i] = {bits.x}, values[i + 1] = {bits.x * kGolden};
        values[i + 2] = {bits.y}, values[i + 3] = {bits.y * kGolden};
      } else {
        uint64_t index = row_index(tile, access, at.block, i / 8);
        index += tile.col_of(at.chunk, i % 8) * (Aligned == 2 ? 1 : access.col);
        uint2 bits = philox(start + counter(index), key);
        uint32_t word = index & 8 ? bits.y : bits.x;
        if constexpr (Aligned == 2) values[i] = {word}, values[i + 1] = {word * kGolden};
        else values[i] = {index & 1 ? word * kGolden : word};
      }
    }
    return values;
  }
};

}  // namespace evtc
