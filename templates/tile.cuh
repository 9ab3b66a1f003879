// What a visitor node sees of any kernel: which points a thread holds, and where its tile lies.
#pragma once
#include "elements.cuh"

namespace evtc {

// 16 points of one thread. Value 8 * h + c is at its row h (of 2) and its column slot c (of 8).
template <class T>
using Fragment = Vector<T, 16>;

// Which fragment: a tile is `chunks` of columns by `blocks` of rows.
struct Spot { int chunk, block; };

// Lays fragments over a tile. `Lanes` threads share a row, and take turns at `Run` columns. Both `wgmma` and
// `mma.sync` have 4 lanes and runs of 2. `Chunks` is 0 where a tile takes whole rows, however long.
template <int Threads, int Lanes, int Run, int Blocks, int Chunks, int Batch, int Scratch>
struct Frame {
  static constexpr int kThreads = Threads, kLanes = Lanes, kRun = Run, kBlocks = Blocks, kChunks = Chunks;
  static constexpr int kBatch = Batch, kScratch = Scratch;  // batch axes; bytes of shared memory for each warp
  static constexpr int kWarps = Threads / 32, kWarpLanes = Lanes < 32 ? Lanes : 32, kHalfRows = 32 / kWarpLanes;
  static constexpr int kBlockRows = 2 * Threads / Lanes, kChunkCols = 8 * Lanes;
  static constexpr int kRows = Blocks * kBlockRows, kCols = Chunks * kChunkCols;

  // How far a thread's column slot c lies from its first.
  static CUTLASS_DEVICE int slot_col(int c) { return c / Run * Lanes * Run + c % Run; }

  // The records below are filled by codegen/record.py.
  struct Problem {
    int rows, cols, depth, steps, split_depth;
    unsigned tiles, tiles_m, tiles_n, fold, band;
    unsigned batch[Batch ? Batch : 1];
  };

  // Strides count elements. `step` is the stride along K, or between the `terms` of a sum.
  struct Access {
    char* data;
    int64_t offset, row, col, step, terms, batch[Batch ? Batch : 1];
  };
};

// Waits for the threads that share a tile. Each kernel defines it.
template <int Threads>
CUTLASS_DEVICE void sync_tile();

// Lets the next kernel in the stream start its set-up, and waits until the last one's results are visible.
// Nothing may touch global memory before this.
CUTLASS_DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class F>
struct Tile {
  typename F::Problem const& problem;
  char* shared = nullptr;  // the thread block's memory, which starts with the warps' scratch
  int warp = 0;  // in the thread block, and known to the compiler to be uniform
  int turn = 0;  // the next slot of the warp's ring of outgoing fragments
  int row = 0, col = 0, batch[F::kBatch ? F::kBatch : 1] = {};

  // Tiles are numbered in bands of rows, back and forth, so that neighbours share operands in L2. The last batch
  // axis counts as more columns where its points share A (`fold`). A cluster takes `Cluster` tiles, one above another.
  template <int Cluster = 1>
  CUTLASS_DEVICE void move_to(unsigned index, int rank = 0) {
    unsigned across = problem.tiles_n, outer = 0;
    if constexpr (F::kBatch > 0) {
      across *= problem.fold;
      outer = index / (problem.tiles_m * across);
      index -= outer * problem.tiles_m * across;
    }
    unsigned band = index / (problem.band * across), rest = index - band * problem.band * across;
    unsigned height = min(problem.band, problem.tiles_m - band * problem.band);
    unsigned n = rest / height, m = band * problem.band + rest - n * height;
    if (band & 1) n = across - 1 - n;
    if constexpr (F::kBatch > 0) {
      outer = outer * problem.fold + n / problem.tiles_n;
      n %= problem.tiles_n;
      CUTLASS_PRAGMA_UNROLL
      for (int axis = F::kBatch - 1; axis > 0; --axis) {
        batch[axis] = outer % problem.batch[axis];
        outer /= problem.batch[axis];
      }
      batch[0] = outer;
    }
    row = (m * Cluster + rank) * F::kRows;
    col = n * F::kCols;
  }

  static CUTLASS_DEVICE int thread() { return threadIdx.x % F::kThreads; }
  static CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }
  CUTLASS_DEVICE int warp_in_tile() const { return unsigned(warp) % F::kWarps; }

  CUTLASS_DEVICE int chunks() const {
    int left = (problem.cols - col + F::kChunkCols - 1) / F::kChunkCols;
    return F::kChunks ? min(left, F::kChunks) : left;
  }
  CUTLASS_DEVICE int first_k() const { return batch[0] * problem.split_depth; }

  CUTLASS_DEVICE int warp_row(int block) const {
    return row + block * F::kBlockRows + warp_in_tile() / (F::kLanes / F::kWarpLanes) * 2 * F::kHalfRows;
  }
  CUTLASS_DEVICE int row_of(int block, int h) const {
    return warp_row(block) + h * F::kHalfRows + lane() / F::kWarpLanes;
  }
  CUTLASS_DEVICE int chunk_col(int chunk) const { return col + chunk * F::kChunkCols; }
  CUTLASS_DEVICE int col_of(int chunk, int c) const {
    return chunk_col(chunk) + threadIdx.x % F::kLanes * F::kRun + F::slot_col(c);
  }
  CUTLASS_DEVICE bool has_row(int r) const { return r < problem.rows; }
  CUTLASS_DEVICE bool has_col(int c) const { return c < problem.cols; }

  CUTLASS_DEVICE int64_t batch_offset(typename F::Access const& access) const {
    int64_t offset = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int axis = 0; axis < F::kBatch; ++axis) offset += batch[axis] * access.batch[axis];
    return offset;
  }
  template <class T>
  CUTLASS_DEVICE T* matrix(typename F::Access const& access) const {
    return reinterpret_cast<T*>(access.data) + batch_offset(access);
  }

  // This warp's scratch, or that of warp `other` of the tile.
  CUTLASS_DEVICE char* scratch() const { return shared + warp * F::kScratch; }
  CUTLASS_DEVICE char* scratch(int other) const { return scratch() + (other - warp_in_tile()) * F::kScratch; }
};

// The moments at which a node may act, beside its `visit` of each fragment.
template <class F>
struct Node {
  CUTLASS_DEVICE void begin_tile(Tile<F> const&) {}  // before the mainloop
  CUTLASS_DEVICE void begin_pass(Tile<F> const&) {}
  CUTLASS_DEVICE void end_chunk(Tile<F> const&, int) {}
  CUTLASS_DEVICE void end_pass(Tile<F> const&) {}
};

// `array[index]` for an array in registers. With a constant index both cost nothing.
template <class T, int N>
CUTLASS_DEVICE T pick(T const (&array)[N], int index) {
  T value = array[0];
  CUTLASS_PRAGMA_UNROLL
  for (int i = 1; i < N; ++i) {
    T other = array[i];
    value = index == i ? other : value;
  }
  return value;
}
template <class T, int N>
CUTLASS_DEVICE void put(T (&array)[N], int index, T value) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < N; ++i) {
    T old = array[i];
    array[i] = index == i ? value : old;
  }
}

// Hides where a pointer or an index came from, or the compiler would multiply out each one near it afresh.
template <class T>
CUTLASS_DEVICE T opaque(T value) {
  asm("" : "+l"(value));
  return value;
}

// The value that lane `source` holds.
template <class T>
CUTLASS_DEVICE T shuffle(T value, int source) {
  if constexpr (sizeof(T) < 4) {
    return bit_cast<T>(Bits<T>(shuffle(uint32_t(bit_cast<Bits<T>>(value)), source)));
  } else {
    struct Words { uint32_t at[sizeof(T) / 4]; } words = bit_cast<Words>(value);
    CUTLASS_PRAGMA_UNROLL
    for (uint32_t& word : words.at) word = __shfl_sync(0xffffffff, word, source);
    return bit_cast<T>(words);
  }
}

// Through a shuffle, or in a cluster each use would read a slow special register to find the address again.
CUTLASS_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<char*>(__cvta_shared_to_generic(shuffle(uint32_t(__cvta_generic_to_shared(memory)), 0)));
}

CUTLASS_DEVICE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }

}  // namespace evtc
