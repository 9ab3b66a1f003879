// Attention's engine for Hopper: persistent, with one thread feeding TMA and two warpgroups of 64 rows on `wgmma`.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

namespace evtc {

// `Rows` rows of one head, in boxes of 64 columns. `wgmma` reads it with either axis as K.
template <int Rows, int Width>
struct Panel {
  static constexpr int kBoxBytes = Rows * 128, kBytes = (Width + 63) / 64 * kBoxBytes;
  char* memory;

  template <class F>
  CUTLASS_DEVICE void load(Mapped const& from, Tile<F> const& tile, int row, LoadBarrier& full) const {
    CUTLASS_PRAGMA_UNROLL
    for (int col = 0; col < Width; col += 64) {
      from.locate(tile, col, row, [&](auto... at) {
        auto arrivals = reinterpret_cast<uint64_t*>(&full);
        cute::SM90_TMA_LOAD::copy(from.map(), arrivals, kCacheHint, memory + col / 64 * kBoxBytes, at...);
      });
    }
  }
  template <class F>
  static CUTLASS_DEVICE void prefetch(Mapped const& from, Tile<F> const& tile) {
    CUTLASS_PRAGMA_UNROLL
    for (int col = 0; col < Width; col += 64)
      from.locate(tile, col, tile.row, [&](auto... at) { cute::SM90_TMA_LOAD::PREFETCH::copy(from.map(), at...); });
  }
  // For 16 of its columns, or of its rows.
  CUTLASS_DEVICE uint64_t columns(int slice) const {
    return advanced(swizzled_descriptor(memory, 16, 128), slice / 4 * kBoxBytes + slice % 4 * 32);
  }
  CUTLASS_DEVICE uint64_t rows(int slice) const {
    return advanced(swizzled_descriptor(memory, kBoxBytes, 128), slice * 16 * 128);
  }

 private:
  static CUTLASS_DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
    uint2 words = bit_cast<uint2>(descriptor);
    return bit_cast<uint64_t>(uint2{words.x + bytes / 16, words.y});
  }
};

// The barriers of a ring of slots, and one thread's place in it.
template <int Slots>
struct SlotRing {
  struct Barriers {
    LoadBarrier full[Slots];
    cutlass::arch::ClusterBarrier empty[Slots];
  };
  Barriers& barriers;
  cutlass::PipelineState<Slots> state = {};

  CUTLASS_DEVICE void initialise() {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Slots; ++i) barriers.full[i].init(1), barriers.empty[i].init(8);
  }
  CUTLASS_DEVICE LoadBarrier& acquire(unsigned bytes) {
    barriers.empty[state.index()].wait(state.phase() ^ 1);
    barriers.full[state.index()].arrive_and_expect_tx(bytes);
    return barriers.full[state.index()];
  }
  CUTLASS_DEVICE void wait() { barriers.full[state.index()].wait(state.phase()); }
  CUTLASS_DEVICE void release() {
    if (cute::elect_one_sync()) barriers.empty[state.index()].arrive();
    ++state;
  }
};

// With `Turns`, the warpgroups start their products alternately, so one's arithmetic hides behind the other's MMAs.
// Shared memory holds the resident panels, each ring of streamed ones, the warps' scratch, and the barriers.
template <class Tree, int Stages, bool Turns>
struct HopperEngine {
  using F = typename Tree::F;
  using Shape = typename Tree::Shape;
  template <class T> using Store = StagedStore<F, T, 0, true>;
  template <int I> using Resident = Panel<F::kRows, Shape::template kWidth<I>>;
  template <int I> using Streamed = Panel<F::kCols, Shape::template kWidth<I>>;
  static constexpr int kResidentBytes = Resident<0>::kBytes + (Shape::kParts - 1) * Resident<1>::kBytes;
  static constexpr int kPanelBytes = kResidentBytes + Stages * (Streamed<0>::kBytes + Streamed<1>::kBytes);
  struct Barriers {
    typename SlotRing<1>::Barriers resident;
    typename SlotRing<Stages>::Barriers streamed[2];
    TileRing<1> tiles;
  };

  unsigned counter;
  char* shared = shared_memory();
  int warp = warp_index(), group = warp / 4;
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + kPanelBytes + 8 * F::kScratch);
  SlotRing<1> residents{barriers.resident};
  SlotRing<Stages> rings[2] = {{barriers.streamed[0]}, {barriers.streamed[1]}};
  Scheduler<1> tiles{barriers.tiles, counter};

  template <int I>
  CUTLASS_DEVICE Resident<I> resident(int row = 0) const { return {shared + I * Resident<0>::kBytes + row * 128}; }
  template <int I>
  CUTLASS_DEVICE Streamed<I> streamed() const {
    return {shared + kResidentBytes + I * Stages * Streamed<0>::kBytes + rings[I].state.index() * Streamed<I>::kBytes};
  }

  // The producer

  template <int I>
  CUTLASS_DEVICE void fetch(typename Tree::Params const& params, Tile<F> const& tile, int head, int col) {
    auto& full = rings[I].acquire(Streamed<I>::kBytes);
    streamed<I>().load(params.streamed[I], at_head(tile, head, params.groups[2 + I]), col, full);
    ++rings[I].state;
  }
  CUTLASS_DEVICE void fetch_resident(typename Tree::Params const& params, Tile<F> const& tile, int head) {
    auto& full = residents.acquire(kResidentBytes);
    resident<0>().load(params.resident[0], at_head(tile, head, params.groups[0]), tile.row, full);
    if constexpr (Shape::kParts > 1)
      resident<1>().load(params.resident[1], at_head(tile, head, params.groups[1]), tile.row, full);
    ++residents.state;
  }
  CUTLASS_DEVICE void initialise(typename Tree::Params const& params) {
    residents.initialise(), rings[0].initialise(), rings[1].initialise();
    cutlass::arch::fence_barrier_init();
    params.streamed[0].prefetch(), params.resident[0].prefetch(), params.streamed[1].prefetch();
  }
  template <class Tiles>
  CUTLASS_DEVICE void produce(typename Tree::Params const& params, Tiles& order) {
    Tile<F> tile{params.problem};
    each_tile<Tree, true>(params, tile, order, [&](Course<Tree> course) {
      if constexpr (Tree::kHasDq) {  // K is in use until the last tile's very end
        Resident<0>::prefetch(params.resident[0], at_head(tile, course.head, params.groups[0]));
        Resident<1>::prefetch(params.resident[1], at_head(tile, course.head, params.groups[1]));
      }
      CUTLASS_PRAGMA_NO_UNROLL
      for (int round = 0; round < course.rounds(); ++round) {
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = 0; i < course.heads; ++i) {
          CUTLASS_PRAGMA_NO_UNROLL
          for (int step = round; step < round + course.span(); ++step) {
            int col = course.col(step);
            fetch<0>(params, tile, course.head + i, col);
            if (i == 0 && step == 0) fetch_resident(params, tile, course.head);  // its memory is free later
            fetch<1>(params, tile, course.head + i, col);
          }
        }
      }
    });
  }

  // The consumers

  CUTLASS_DEVICE void begin(Tile<F> const&, Course<Tree>) { residents.wait(); }
  CUTLASS_DEVICE void release_resident() { residents.release(); }
  template <int I> CUTLASS_DEVICE void wait() { rings[I].wait(); }
  template <int I> CUTLASS_DEVICE void release() { rings[I].release(); }

  CUTLASS_DEVICE void take_turn() const {
    if (Turns) NamedBarrier::sync(256, uint32_t(group));
  }
  CUTLASS_DEVICE void pass_turn() const {
    if (Turns) NamedBarrier::arrive(256, uint32_t(1 - group));
  }

  // 0, but not provably. Descriptors that are the same in each step would otherwise all be kept in registers.
  CUTLASS_DEVICE int afresh() const {
    return Tree::kListed || Shape::kKind == Kind::kKeys ? rings[0].state.index() & 64 : 0;
  }
  template <int I>
  CUTLASS_DEVICE void multiply(float* product) const {
    constexpr int kRegisters = F::kCols / 2;
    auto rows = resident<I>(64 * group + afresh());
    CUTLASS_PRAGMA_UNROLL
    for (int slice = 0; slice < Shape::template kWidth<I> / 16; ++slice)
      wgmma<typename Tree::Multiply>(rows.columns(slice), streamed<I>().columns(slice),
                                     *reinterpret_cast<float(*)[kRegisters]>(product), slice > 0,
                                     cute::make_int_sequence<kRegisters>{});
  }
  template <int I, int N, int Words>
  CUTLASS_DEVICE void accumulate(float (&sum)[N], uint32_t const (&weights)[Words]) const {
    using Mma = Choose<bool(I), typename Tree::Accumulate1, typename Tree::Accumulate0>;
    CUTLASS_PRAGMA_UNROLL
    for (int slice = 0; slice < Words / 4; ++slice)
      from_registers<Mma>(weights + 4 * slice, streamed<I>().rows(slice), sum, cute::make_int_sequence<N>{});
  }
  template <class Mma, int N, int... R>
  static CUTLASS_DEVICE void from_registers(uint32_t const* a, uint64_t b, float (&sum)[N], cute::int_sequence<R...>) {
    Mma::fma(a[0], a[1], a[2], a[3], b, sum[R]...);
  }

  template <class Batch, class... Sums>
  static CUTLASS_DEVICE void issue(Batch batch, Sums&... sums) {
    (fence(sums), ...);
    cute::warpgroup_arrive();
    batch();
    cute::warpgroup_commit_batch();
  }
  template <int Pending, class... Results>
  static CUTLASS_DEVICE void settle(Results&... results) {
    cute::warpgroup_wait<Pending>();
    (fence(results), ...);
  }
  // Keeps the work on `values` ahead of the next `settle`, which ptxas moves up to the last branch. This wait is one,
  // and returns at once.
  template <int N>
  CUTLASS_DEVICE void finish_first(float (&values)[N]) {
    fence(values);
    wait<1>();
  }
};

template <class Tree, int Stages, bool Turns>
CUTLASS_DEVICE void run_sweep(unsigned counter, typename Tree::Params const& params) {
  HopperEngine<Tree, Stages, Turns> engine{counter};
  bool is_producer = engine.warp == 8 && cute::elect_one_sync();
  if (is_producer) engine.tiles.initialise(), engine.initialise(params);
  __syncthreads();
  engine.tiles.begin(is_producer);

  if (engine.group == 2) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (engine.warp == 8 && cute::elect_one_sync()) {
      engine.produce(params, engine.tiles);
      engine.tiles.leave_segment(params.problem.tiles);
      engine.tiles.finish();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Tile<typename Tree::F> tile{params.problem, engine.shared + engine.kPanelBytes, engine.warp};
    if (engine.group == 1) engine.pass_turn();
    sweep<Tree>(engine, params, tile);
  }
}

}  // namespace evtc
