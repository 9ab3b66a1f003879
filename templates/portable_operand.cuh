// An operand's tile in the portable kernel: from global to shared memory, and from there to `mma.sync`'s registers.
#pragma once
#include "staged.cuh"

namespace evtc {

// `Extent` rows of A or columns of B, by `Depth` along K. Shared memory has the same axis contiguous as global memory,
// with lines padded so that no read below has a bank conflict. `Wide` operands have aligned lines of stride 1.
template <class T, bool KMajor, bool Wide, int Extent, int Depth>
struct PaddedTile {
  using Element = T;
  static constexpr int kThreads = 128, kUnit = 16 / sizeof(T);
  static constexpr int kLines = KMajor ? Extent : Depth, kLength = KMajor ? Depth : Extent;
  static constexpr int kPitch = kLength + (!KMajor && sizeof(T) == 4 ? 8 : kUnit), kBytes = kLines * kPitch * sizeof(T);
  char* memory;

  CUTLASS_DEVICE T* at(int index, int k) const {
    return reinterpret_cast<T*>(memory) + (KMajor ? index * kPitch + k : k * kPitch + index);
  }

  // `from` is the tile's first element. What lies past `left` indices or `k_left` along K becomes zero.
  CUTLASS_DEVICE void fill(T const* from, int64_t stride, int64_t k_stride, int left, int k_left) const {
    int64_t line_stride = KMajor ? stride : k_stride, inner_stride = KMajor ? k_stride : stride;
    int lines_left = KMajor ? left : k_left, length_left = KMajor ? k_left : left;
    T* to = reinterpret_cast<T*>(memory);
    if constexpr (Wide) {
      constexpr unsigned kUnits = kLength / kUnit, kCount = kLines * kUnits;
      constexpr bool kRegular = kThreads % kUnits == 0;  // a thread then keeps its place in the line
      CUTLASS_PRAGMA_UNROLL
      for (unsigned first = 0; first < kCount; first += kThreads) {
        unsigned i = threadIdx.x + (kRegular ? 0 : first), skipped = kRegular ? first / kUnits : 0;
        int line = i / kUnits, inner = i % kUnits * kUnit;
        int bytes = line + int(skipped) < lines_left ? min(max(length_left - inner, 0), kUnit) * sizeof(T) : 0;
        if (kCount % kThreads == 0 || first + threadIdx.x < kCount)
          copy_async(to + (line + skipped) * kPitch + inner, from + line * line_stride + inner + skipped * line_stride, bytes);
      }
    } else {
#pragma unroll 8
      for (unsigned first = 0; first < kLines * kLength; first += kThreads) {
        int line = (first + threadIdx.x) / kLength, inner = (first + threadIdx.x) % kLength;
        Bits<T> bits = {};
        if (line < lines_left && inner < length_left)
          bits = __ldg(reinterpret_cast<Bits<T> const*>(from + line * line_stride + inner * inner_stride));
        write(to + line * kPitch + inner, bits);
      }
    }
  }

  // 16 indices by 32 bytes of K, in the order of the MMA's A: register i has index + 8 * (i % 2) + lane / 4, and
  // 4 bytes of half i / 2 of K. For B, registers i and i + 2 make one operand.
  CUTLASS_DEVICE Vector<uint32_t, 4> fragment(int index, int k) const {
    int lane = threadIdx.x % 32;
    Vector<uint32_t, 4> r;
    auto row = [](T const* first) -> auto& { return *reinterpret_cast<cute::uint128_t const*>(first); };
    if constexpr (KMajor) {
      cute::SM75_U32x4_LDSM_N::copy(row(at(index + lane % 16, k + lane / 16 * kUnit)), r[0], r[1], r[2], r[3]);
    } else if constexpr (sizeof(T) == 2) {
      T const* first = at(index + lane / 8 % 2 * 8, k + lane / 16 * 8 + lane % 8);
      cute::SM75_U16x8_LDSM_T::copy(row(first), r[0], r[1], r[2], r[3]);
    } else {
      constexpr int kPacked = 4 / sizeof(T);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        Vector<Bits<T>, kPacked> packed;
        CUTLASS_PRAGMA_UNROLL
        for (int e = 0; e < kPacked; ++e)
          packed[e] = read<Bits<T>>(at(index + i % 2 * 8 + lane / 4, k + i / 2 * kUnit + lane % 4 * kPacked + e));
        r[i] = bit_cast<uint32_t>(packed);
      }
    }
    return r;
  }

  // Four steps of K for `N` neighbouring indices, as [index][k], in the widest reads that the layout allows.
  template <int N>
  CUTLASS_DEVICE Vector<Vector<T, 4>, N> block(int index, int k) const {
    Vector<Vector<T, 4>, N> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < (KMajor ? N : 4); ++i) {
      if constexpr (KMajor) {
        values[i] = read<Vector<T, 4>>(at(index + i, k));
      } else {
        auto across = read<Vector<T, N>>(at(index, k + i));
        CUTLASS_PRAGMA_UNROLL
        for (int n = 0; n < N; ++n) values[n][i] = across[n];
      }
    }
    return values;
  }
};

}  // namespace evtc
