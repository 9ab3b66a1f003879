// Finds a tile's group from offsets that only the device knows.
#pragma once
#include "warp.cuh"

namespace evtc {

struct Offsets {
  char const* data;
  int64_t stride;  // in bytes
  int groups, total, itemsize;

  CUTLASS_DEVICE int64_t operator[](int group) const {
    char const* at = data + group * stride;
    return itemsize == 8 ? read<int64_t>(at) : read<int>(at);
  }
};

template <class T, class Op>
CUTLASS_DEVICE T scan_lanes(T value, Op op) {
  CUTLASS_PRAGMA_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    T earlier = __shfl_up_sync(0xffffffff, value, distance);
    if (threadIdx.x % 32 >= distance) value = op(earlier, value);
  }
  return value;
}

// A whole warp walks the groups, 32 at a time and only forwards. An offset is clamped between the one before it and
// the total, so spans never overlap or leave the tensor.
struct GroupWalk {
  int group = 0, begin = 0, end = 0;  // the last one found
  int passed_groups = 0, passed_end = 0;
  unsigned passed_tiles = 0;

  // Finds the group of tile `index`, which becomes an index into that group. `tiles(size)` counts a group's.
  template <bool Checks = false, class Count>
  CUTLASS_DEVICE bool find(Offsets const& offsets, unsigned& index, Count tiles) {
    int lane = threadIdx.x % 32;
    for (; passed_groups < offsets.groups; passed_groups += 32) {
      bool exists = passed_groups + lane < offsets.groups;
      int64_t offset = exists ? offsets[passed_groups + lane] : 0;
      int last = offset < passed_end ? passed_end : offset > offsets.total ? offsets.total : int(offset);
      last = scan_lanes(last, [](int a, int b) { return max(a, b); });
      if constexpr (Checks) {
        if (exists && offset != last)
          __assertfail("offs never decreases, and is between 0 and the total", "evtc", 0, "grouped_gemm", 1);
      }
      int first = __shfl_up_sync(0xffffffff, last, 1);
      if (lane == 0) first = passed_end;
      unsigned count = exists ? tiles(last - first) : 0;
      unsigned through = passed_tiles + scan_lanes(count, [](unsigned a, unsigned b) { return a + b; });
      if (unsigned beyond = __ballot_sync(0xffffffff, through > index)) {
        int source = __ffs(beyond) - 1;
        group = passed_groups + source, begin = shuffle(first, source), end = shuffle(last, source);
        index -= shuffle(through - count, source);
        return true;
      }
      passed_end = shuffle(last, 31), passed_tiles = shuffle(through, 31);
    }
    return false;
  }

  // The same for the rows past the last group, which count as group 0. This walk passes every offset, in a kernel with
  // no product, so it is the one that stops at a bad one.
  template <class Count>
  CUTLASS_DEVICE bool find_in_rest(Offsets const& offsets, unsigned index, Count tiles) {
    find<true>(offsets, index, [](int) { return 0u; });
    begin = passed_end, end = offsets.total, passed_tiles = tiles(end - begin);
    return index < passed_tiles;
  }
};

}  // namespace evtc
