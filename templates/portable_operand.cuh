// An operand's tile in the portable kernel: from global to shared memory, and from there to `mma.sync`'s registers.
#pragma once
#include "staged.cuh"

namespace evtc {

enum class Lines { kWhole, kRagged, kAny };

// `Extent` rows of A or columns of B, by `Depth` along K. Shared memory has the same axis contiguous as global memory,
// with each line's units swizzled against bank conflicts; padding would split `cp.async`'s requests.
// The lines in global memory are aligned and a whole number of 16 bytes long, or only aligned, or have any strides.
template <class T, bool KMajor, Lines Kind, int Extent, int Depth, int Threads>
struct OperandTile {
  using Element = T;
  static constexpr int kExtent = Extent, kDepth = Depth, kThreads = Threads, kUnit = 16 / sizeof(T);
  static constexpr int kLines = KMajor ? Extent : Depth, kLength = KMajor ? Depth : Extent;
  static constexpr int kLineBytes = kLength * sizeof(T), kBytes = kLines * kLineBytes;
  static constexpr unsigned kUnits = kLength / kUnit;
  static constexpr bool kRegular = Kind != Lines::kAny && kThreads % kUnits == 0;  // a thread keeps its place in a line
  char* memory;

  static CUTLASS_DEVICE unsigned thread() { return threadIdx.x % Threads; }

  CUTLASS_DEVICE T* in_line(unsigned line, unsigned inner) const {
    unsigned key = kLineBytes % 128 == 0 ? line % 8 : kLineBytes % 64 == 0 ? line / 2 % 4 : 0;
    return reinterpret_cast<T*>(memory + line * kLineBytes + (inner * unsigned(sizeof(T)) ^ key * 16));
  }
  // `further` is a constant number of lines. A multiple of 8 leaves the swizzle alone, and costs no instruction.
  CUTLASS_DEVICE char* beyond(unsigned further, unsigned line, unsigned inner) const {
    return opaque_shared(in_line(line + further % 8, inner)) + further / 8 * 8 * kLineBytes;
  }
  CUTLASS_DEVICE T* at(int index, int k) const { return KMajor ? in_line(index, k) : in_line(k, index); }

  // A thread's place in global memory, at the first step of a tile whose first element is `origin`.
  struct Cursor {
    char const* at;
    int64_t line_bytes, inner_bytes;
    int left;  // indices

    CUTLASS_DEVICE void start(T const* origin, int64_t stride, int64_t k_stride, int indices) {
      line_bytes = (KMajor ? stride : k_stride) * sizeof(T);
      inner_bytes = (Kind != Lines::kAny ? 1 : KMajor ? k_stride : stride) * sizeof(T);
      at = reinterpret_cast<char const*>(origin), left = indices;
      if (kRegular) at += thread() / kUnits * line_bytes + thread() % kUnits * 16;
    }
    CUTLASS_DEVICE void advance() { at = opaque(at + Depth * (KMajor ? inner_bytes : line_bytes)); }
  };

  // Fills one of `Slices` slices. What lies past the last index, or `k_left` along K, becomes zero.
  template <int Slices>
  CUTLASS_DEVICE void fill(int slice, Cursor const& from, int k_left) const {
    int lines_left = KMajor ? from.left : k_left, length_left = KMajor ? k_left : from.left;
    if constexpr (Kind != Lines::kAny) {
      constexpr unsigned kCount = kLines * kUnits, kTurns = (kCount - 1) / kThreads + 1;
      CUTLASS_PRAGMA_UNROLL
      for (unsigned turn = 0; turn < kTurns; ++turn) {
        unsigned first = turn * kThreads, i = thread() + (kRegular ? 0 : first);
        if (turn * Slices / kTurns != slice || (kCount % kThreads && first + thread() >= kCount)) continue;
        int line = i / kUnits, inner = i % kUnits * kUnit, further = kRegular ? first / kUnits : 0;
        int64_t offset = kRegular ? further * from.line_bytes : line * from.line_bytes + inner * sizeof(T);
        bool inside = further < (inner < length_left ? lines_left - line : 0);
        if (Kind == Lines::kWhole || !is_cut(length_left - inner))
          copy_async_if(inside, beyond(further, line, inner), from.at + offset);
      }
      if (Kind == Lines::kRagged && slice == 0) fill_cut_units(from, lines_left, length_left);
    } else if (slice == 0) {
#pragma unroll 8
      for (unsigned first = 0; first < kLines * kLength; first += kThreads) {
        int line = (first + thread()) / kLength, inner = (first + thread()) % kLength;
        Bits<T> bits = {};
        if (line < lines_left && inner < length_left)
          bits = __ldg(reinterpret_cast<Bits<T> const*>(from.at + line * from.line_bytes + inner * from.inner_bytes));
        write(in_line(line, inner), bits);
      }
    }
  }

  // Whether a line ends within the unit that has `left` elements from its start on.
  static CUTLASS_DEVICE bool is_cut(int left) { return unsigned(left - 1) < kUnit - 1; }

  // Those units go element by element: `cp.async` can take fewer than 16 bytes, but it reads all of them.
  CUTLASS_DEVICE void fill_cut_units(Cursor const& from, int lines_left, int length_left) const {
    int count = length_left % kUnit, inner = length_left - count;
    if (count <= 0 || inner >= kLength) return;
    char const* origin = kRegular ? from.at - thread() / kUnits * from.line_bytes - thread() % kUnits * 16 : from.at;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int line = thread(); line < kLines; line += kThreads) {
      auto source = reinterpret_cast<Bits<T> const*>(origin + line * from.line_bytes) + inner;
      Vector<Bits<T>, kUnit> unit = {};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kUnit - 1; ++i)
        if (i < count && line < lines_left) unit[i] = __ldg(source + i);
      write(in_line(line, inner), unit);
    }
  }

  // 16 indices from `first + index` by 32 bytes of K, as four registers of 8 by 16. `index` and `k` are constants.
  // The MMA takes A's with the index changing first, and B's, which are two operands, with K changing first.
  template <bool IsA>
  CUTLASS_DEVICE Vector<uint32_t, 4> fragment(int first, int index, int k) const {
    int lane = threadIdx.x % 32;
    auto index_of = [&](int i) { return first + (IsA ? i % 2 : i / 2) * 8; };
    auto k_of = [&](int i) { return (IsA ? i / 2 : i % 2) * kUnit; };
    Vector<uint32_t, 4> r;
    auto row = [](char const* start) -> auto& { return *reinterpret_cast<cute::uint128_t const*>(start); };
    if constexpr (KMajor) {
      char const* start = beyond(index, index_of(lane / 8) + lane % 8, k + k_of(lane / 8));
      cute::SM75_U32x4_LDSM_N::copy(row(start), r[0], r[1], r[2], r[3]);
    } else if constexpr (sizeof(T) == 2) {
      char const* start = beyond(k, k_of(lane / 8) + lane % 8, index + index_of(lane / 8));
      cute::SM75_U16x8_LDSM_T::copy(row(start), r[0], r[1], r[2], r[3]);
    } else {
      constexpr int kPacked = 4 / sizeof(T);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        Vector<Bits<T>, kPacked> packed;
        CUTLASS_PRAGMA_UNROLL
        for (int e = 0; e < kPacked; ++e)
          packed[e] = read<Bits<T>>(at(index + index_of(i) + lane / 4, k + k_of(i) + lane % 4 * kPacked + e));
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
