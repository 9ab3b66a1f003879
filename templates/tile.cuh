// What a visitor node sees of any kernel: which points a thread holds, and where its tile lies.
#pragma once
#include "groups.cuh"

namespace evtc {

// 16 points of one thread. Value 8 * h + c is at its row h (of 2) and its column slot c (of 8).
template <class T>
using Fragment = Vector<T, 16>;

// Which fragment: a tile is `chunks` of columns by `blocks` of rows.
struct Spot { int chunk, block; };

// What a group's span applies to, where the first batch axis counts groups: see `Groups` in ir/stage.py.
enum class Span { kDense, kRows, kCols, kDepth, kRest, kNone };

// Lays fragments over a tile. `Lanes` threads share a row, and take turns at `Run` columns. Both `wgmma` and
// `mma.sync` have 4 lanes and runs of 2. `Chunks` is 0 where a tile takes whole rows, however long.
// The last chunk lacks `Trim` columns.
template <int Threads, int Lanes, int Run, int Blocks, int Chunks, int Batch, int Scratch, Span Axis = Span::kDense,
          int Trim = 0>
struct Frame {
  static constexpr int kThreads = Threads, kLanes = Lanes, kRun = Run, kBlocks = Blocks, kChunks = Chunks;
  static constexpr int kBatch = Batch, kScratch = Scratch;  // batch axes; bytes of shared memory for each warp
  static constexpr Span kSpan = Axis;
  static constexpr bool kGrouped = Axis != Span::kDense, kRaggedRows = Axis == Span::kRows || Axis == Span::kRest;
  static constexpr int kWarps = Threads / 32, kWarpLanes = Lanes < 32 ? Lanes : 32, kHalfRows = 32 / kWarpLanes;
  static constexpr int kBlockRows = 2 * Threads / Lanes, kChunkCols = 8 * Lanes;
  static constexpr int kRows = Blocks * kBlockRows, kCols = Chunks * kChunkCols - Trim, kTrim = Trim;

  // How far a thread's column slot c lies from its first.
  static CUTLASS_DEVICE int slot_col(int c) { return c / Run * Lanes * Run + c % Run; }

  // The records below are filled by backends/cuda/record.py.
  struct Sizes {
    int rows, cols, depth, split_depth;
    unsigned tiles;  // with groups: in one group, or in one row of its tiles if the rows are ragged
    unsigned tiles_m, tiles_n, band, fold_and_batch[1 + Batch];
  };
  struct GroupedSizes : Sizes { Offsets offsets; };
  using Problem = Choose<kGrouped, GroupedSizes, Sizes>;

  // Strides count elements. `step` is the stride along K, or between the `terms` of a sum.
  struct Access {
    char* data;
    int64_t offset, row, col, step, terms, batch[Batch ? Batch : 1];
  };
};

// The operands of one product. A tree's `factors` has one for each product that its accumulator sums. If those are
// several, its `depths` has each one's K, and the problem's depth is that of all their steps.
template <class Operand, int Operands, class Left = Operand>
struct Factors {
  Left a;
  Operand b[Operands];
};
template <class Tree>
constexpr int kSummands = sizeof(Tree::Params::factors) / sizeof(Tree::Params::factors[0]);
template <class Tree>
constexpr int kOperandsOf = sizeof(Tree::Params::factors[0].b) / sizeof(Tree::Params::factors[0].b[0]);

// Waits for the threads that share a tile. Each kernel defines it.
template <int Threads>
CUTLASS_DEVICE void sync_tile();

// Until its results are visible. Nothing may touch a tensor before this.
CUTLASS_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Once every thread block has called this, the next kernel in the stream may start its set-up.
CUTLASS_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
CUTLASS_DEVICE void follow_previous_kernel() { wait_for_previous_kernel(), release_next_kernel(); }

// Where a warp is in its rings of fragments, which runs on from tile to tile.
struct Rings {
  unsigned turn = 0;    // which of two slots takes the next fragment on its way out
  unsigned phases = 0;  // a bit for each barrier that waits for one on its way in
};

// `Down` or `Across` neighbouring tiles are numbered as one, and `rank` tells them apart.
template <class F>
struct Tile {
  typename F::Problem const& problem;
  char* shared = nullptr;  // where the warps' scratch starts
  int warp = 0;            // in the thread block, and known to the compiler to be uniform
  Rings rings;
  GroupWalk span;
  unsigned number = 0;
  int row = 0, col = 0, batch[F::kBatch ? F::kBatch : 1] = {};

  // Whether the segment has a tile `index`. A whole warp asks, for rising indices.
  template <int Down = 1>
  CUTLASS_DEVICE bool find(unsigned index) {
    number = index;
    auto tiles = [&](int size) { return problem.tiles * (F::kRaggedRows ? tiles_down<Down>(size) : 1); };
    if constexpr (F::kSpan == Span::kRest) return span.find_in_rest(problem.offsets, number, tiles);
    else if constexpr (F::kGrouped) return span.find(problem.offsets, number, tiles);
    else return index < problem.tiles;
  }
  // How many it has, once `find` has failed.
  CUTLASS_DEVICE unsigned count() const { return F::kGrouped ? span.passed_tiles : problem.tiles; }

  // Moves to the tile just found. Tiles are numbered in bands of rows, back and forth, so that neighbours share
  // operands in L2. The last batch axis counts as more columns where its points share A (`fold`).
  template <int Down = 1, int Across = 1>
  CUTLASS_DEVICE void move(int rank = 0) {
    constexpr bool kBatched = F::kBatch > F::kGrouped;
    unsigned down = F::kRaggedRows ? tiles_down<Down>(span.end - span.begin) : problem.tiles_m;
    unsigned fold = kBatched ? problem.fold_and_batch[0] : 1, across = problem.tiles_n * fold;
    unsigned outer = kBatched ? number / (down * across) : 0, index = number - outer * down * across;
    unsigned band = index / (problem.band * across), rest = index - band * problem.band * across;
    unsigned height = min(problem.band, down - band * problem.band);
    unsigned n = rest / height, m = band * problem.band + rest - n * height;
    if (band & 1) n = across - 1 - n;
    if constexpr (kBatched) {
      outer = outer * fold + n / problem.tiles_n;
      n %= problem.tiles_n;
      CUTLASS_PRAGMA_UNROLL
      for (int axis = F::kBatch - 1; axis > 0; --axis) {
        batch[axis] = outer % problem.fold_and_batch[1 + axis];
        outer /= problem.fold_and_batch[1 + axis];
      }
    }
    batch[0] = F::kGrouped ? span.group : outer;
    row = (m * Down + rank % Down) * F::kRows + (F::kRaggedRows ? span.begin : 0);
    col = (n * Across + rank % Across) * F::kCols + (F::kSpan == Span::kCols ? span.begin : 0);
  }
  template <int Down>
  static CUTLASS_DEVICE unsigned tiles_down(unsigned rows) { return (rows + Down * F::kRows - 1) / (Down * F::kRows); }

  // Where this tile's rows, columns and K end. A tensor's own extent is the problem's.
  CUTLASS_DEVICE int rows() const { return F::kRaggedRows ? span.end : problem.rows; }
  CUTLASS_DEVICE int cols() const {
    return F::kSpan == Span::kCols ? span.end : F::kTrim ? min(problem.cols, col + F::kCols) : problem.cols;
  }
  CUTLASS_DEVICE int first_k() const { return F::kSpan == Span::kDepth ? span.begin : batch[0] * problem.split_depth; }
  // Every share of a split K takes the same number of steps, and none takes no step.
  template <int Depth>
  CUTLASS_DEVICE int steps() const {
    unsigned depth = problem.split_depth ? problem.split_depth : problem.depth;
    if constexpr (F::kSpan == Span::kDepth) depth = span.end - span.begin;
    return max((depth + Depth - 1) / Depth, 1u);
  }
  CUTLASS_DEVICE int end_k() const { return F::kSpan == Span::kDepth ? span.end : problem.depth; }
  // Where Hopper's steps start, if they are `depth` in all. A group's end with it, so only the first is clipped.
  CUTLASS_DEVICE int first_step(int depth) const { return F::kSpan == Span::kDepth ? end_k() - depth : first_k(); }

  static CUTLASS_DEVICE int thread() { return threadIdx.x % F::kThreads; }
  static CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }
  CUTLASS_DEVICE int warp_in_tile() const { return unsigned(warp) % F::kWarps; }

  CUTLASS_DEVICE int chunks() const {
    int left = (cols() - col + F::kChunkCols - 1) / F::kChunkCols;
    return F::kChunks ? min(left, F::kChunks) : left;
  }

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
  CUTLASS_DEVICE bool has_row(int r) const { return r < rows(); }
  CUTLASS_DEVICE bool has_col(int c) const { return c < cols(); }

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
  CUTLASS_DEVICE void end_pass(Tile<F> const&) {}
};

}  // namespace evtc
