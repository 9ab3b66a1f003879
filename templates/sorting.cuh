// Kernels that put indices in order: the largest of a row, and tokens by their expert. They have no visitor tree.
#include "tile.cuh"

namespace evtc {

constexpr int kSortThreads = 256, kSortWarps = kSortThreads / 32;  // as in operators/indexing/steps.py
constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
struct TopK {
  T const* x;
  T* values;
  int64_t* indices;
  int64_t rows, row, col;  // the last two are strides
  int cols, k, largest;
};

// Keys rise with the value, NaN being the largest. Among equal values the first has the greatest.
CUTLASS_DEVICE uint64_t sort_key(float value, int col, bool largest) {
  uint32_t bits = __float_as_uint(value + 0.f);
  bits = value != value ? ~0u : bits ^ (bits >> 31 ? ~0u : 1u << 31);
  return uint64_t(largest ? bits : ~bits) << 32 | ~uint32_t(col);
}

// A warp takes a row, and finds k times the greatest key below the last.
template <class T>
CUTLASS_DEVICE void top_k(TopK<T> const& p) {
  follow_previous_kernel();
  int lane = threadIdx.x % 32;
  int64_t row = int64_t(blockIdx.x) * kSortWarps + threadIdx.x / 32;
  if (row >= p.rows) return;
  T const* x = p.x + row * p.row;
  uint64_t limit = ~0ull;
  for (int j = 0; j < p.k; ++j) {
    uint64_t best = 0;
#pragma unroll 4
    for (int col = lane; col < p.cols; col += 32) {
      uint64_t key = sort_key(widen(read<T>(x + col * p.col)), col, p.largest);
      best = key <= limit && key > best ? key : best;
    }
    uint32_t high = __reduce_max_sync(kAllLanes, uint32_t(best >> 32));
    uint32_t low = __reduce_max_sync(kAllLanes, best >> 32 == high ? uint32_t(best) : 0u);
    limit = (uint64_t(high) << 32 | low) - 1;
    if (lane == 0) {
      write(p.values + row * p.k + j, read<T>(x + ~low * p.col));
      p.indices[row * p.k + j] = ~low;
    }
  }
}

// A stable counting sort of the (token, choice) pairs. A thread block takes a `chunk` of them. Shared memory holds an
// int for each expert, one for the index `groups`, which sorts last, and one for each warp.
template <class Int>
struct Routing {
  Int const* experts;
  int *offs, *order, *tokens, *positions, *counts;
  int64_t row, col;
  int pairs, k, groups, chunk;

  CUTLASS_DEVICE int first() const { return blockIdx.x * chunk; }
  CUTLASS_DEVICE int end() const { return first() + min(chunk, pairs - first()); }
  CUTLASS_DEVICE int expert(int pair) const {
    Int found = experts[pair / k * row + pair % k * col];
    if (found < 0 || found > groups) {
      __assertfail("an expert's index is between 0 and the number of experts", "evtc", 0, "moe", 1);
      __trap();
    }
    return found;
  }
  CUTLASS_DEVICE void count(int* found) const {
    for (int group = threadIdx.x; group <= groups; group += kSortThreads) found[group] = 0;
    __syncthreads();
    for (int pair = first() + threadIdx.x; pair < end(); pair += kSortThreads) atomicAdd(found + expert(pair), 1);
    __syncthreads();
  }
};

// A single block does without this kernel.
template <class Int>
CUTLASS_DEVICE void count_pairs(Routing<Int> const& p) {
  follow_previous_kernel();
  int* found = reinterpret_cast<int*>(shared_memory());
  p.count(found);
  for (int group = threadIdx.x; group <= p.groups; group += kSortThreads)
    p.counts[blockIdx.x * (p.groups + 1) + group] = found[group];
}

template <class Int>
CUTLASS_DEVICE void place_pairs(Routing<Int> const& p) {
  follow_previous_kernel();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int* next = reinterpret_cast<int*>(shared_memory());  // where this block's next pair of each expert goes
  int* totals = next + p.groups + 1;
  if (gridDim.x == 1) p.count(next);

  for (int first = 0, start = 0; first <= p.groups; first += kSortThreads) {
    int group = first + threadIdx.x, total = 0, earlier = 0;
    if (group <= p.groups && gridDim.x == 1) {
      total = next[group];
    } else if (group <= p.groups) {
#pragma unroll 8
      for (unsigned block = 0; block < gridDim.x; ++block) {
        int count = p.counts[block * (p.groups + 1) + group];
        total += count, earlier += block < blockIdx.x ? count : 0;
      }
    }
    int end = scan_lanes(total, [](int a, int b) { return a + b; });
    if (lane == 31) totals[warp] = end;
    __syncthreads();
    end += start;
    for (int other = 0; other < kSortWarps; ++other) end += other < warp ? totals[other] : 0, start += totals[other];
    if (group <= p.groups) next[group] = end - total + earlier;
    if (group < p.groups && blockIdx.x == 0) p.offs[group] = end;
    __syncthreads();
  }

  for (int first = p.first(); first < p.end(); first += kSortThreads) {
    int pair = first + threadIdx.x, group = pair < p.end() ? p.expert(pair) : -1, position = 0;
    unsigned peers = __match_any_sync(kAllLanes, group);
    int rank = __popc(peers & ((1u << lane) - 1));
    for (int turn = 0; turn < kSortWarps; ++turn) {
      if (turn == warp) {
        if (group >= 0) position = next[group] + rank;
        __syncwarp();
        if (group >= 0 && rank == 0) next[group] = position + __popc(peers);
      }
      __syncthreads();
    }
    if (group >= 0) p.positions[pair] = position, p.order[position] = pair, p.tokens[position] = pair / p.k;
  }
}

}  // namespace evtc
