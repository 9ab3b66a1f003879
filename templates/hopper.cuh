// The GEMM for Hopper: persistent, with one thread feeding TMA and two warpgroups on `wgmma` and the epilogue.
// Ping-pong gives the warpgroups alternate tiles, so one's epilogue hides behind the other's mainloop; otherwise they
// share each tile. The thread blocks of a cluster lie one above another and share B.
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "gather.cuh"
#include "scales.cuh"
#include "scheduler.cuh"
#include "tma.cuh"
#include "visit.cuh"

namespace evtc {

namespace gmma = cute::SM90::GMMA;
using cutlass::arch::NamedBarrier;

// Named barriers 0 and 1 order the ping-pong, and 2 and 3 are for the threads that share a tile.
template <int Threads>
CUTLASS_DEVICE void sync_tile() { NamedBarrier::sync(Threads, 2 + threadIdx.x / Threads); }

template <class Mma, class T, int N, int... I>
CUTLASS_DEVICE void wgmma(uint64_t a, uint64_t b, T (&acc)[N], bool add, cute::int_sequence<I...>) {
  Mma::fma(a, b, reinterpret_cast<MmaRegister<T>&>(acc[I])..., gmma::ScaleOut(add));
}

// Keeps the compiler from moving uses of registers across the asynchronous MMAs that write them.
template <class T, int N>
CUTLASS_DEVICE void fence(T (&acc)[N]) {
  CUTLASS_PRAGMA_UNROLL
  for (T& value : acc) cute::warpgroup_fence_operand(reinterpret_cast<MmaRegister<T>&>(value));
}

// Shared memory holds the epilogue's barriers, the warps' scratch, the stages, the pipeline's barriers, the
// scheduler's ring, and `ScaleCount` block scales for each stage. With `Gathers`, each tree's A is a `GatheredTile`.
template <bool PingPong, int Cluster, int Stages, int StageBytes, int Scratch, int ScaleCount, bool Gathers = false>
struct Hopper {
  using Pipeline = cutlass::PipelineTmaAsync<Stages>;
  using State = typename Pipeline::PipelineState;
  using Role = typename Pipeline::ThreadCategory;
  using Tiles = Scheduler<Cluster>;
  static constexpr int kProducer = 256, kCopiers = ScaleCount || Gathers ? kCopyThreads : 0;
  static_assert(Stages + 3 < Tiles::Ring::kSlots);

  char* shared = shared_memory() + kLoadBarrierBytes;
  int warp = warp_index(), group = warp / 4;

  CUTLASS_DEVICE char* stage(int index) const { return shared + 8 * Scratch + index * StageBytes; }
  static CUTLASS_DEVICE int rank() { return blockIdx.x % Cluster; }
  CUTLASS_DEVICE auto& ring() const {
    return *reinterpret_cast<typename Tiles::Ring*>(stage(Stages) + sizeof(typename Pipeline::SharedStorage));
  }
  CUTLASS_DEVICE float* scales(int index) const { return reinterpret_cast<float*>(&ring() + 1) + index * ScaleCount; }

  template <class Initialise, class Signal>
  CUTLASS_DEVICE Pipeline pipeline(Role role, uint32_t bytes = 0) {
    typename Pipeline::Params params;
    params.transaction_bytes = bytes;
    params.role = role;
    params.is_leader = role == Role::Producer;
    params.num_producers = 1 + kCopiers;
    params.num_consumers = PingPong ? 128 : 256;
    return Pipeline(*reinterpret_cast<typename Pipeline::SharedStorage*>(stage(Stages)), params,
                    cute::Shape<cute::Int<Cluster>, cute::_1, cute::_1>{}, Initialise{}, Signal{});
  }

  // A small tile's step is as short as this loop, so all that can be is done before it.
  template <class Tree, class Factors>
  CUTLASS_DEVICE void produce_product(Factors const& params, Tile<typename Tree::F> const& tile, int steps,
                                      State& state) {
    using A = typename Tree::A;
    using B = typename Tree::B;
    constexpr int kOperands = kOperandsOf<Tree>, kSpread = Tree::kParts / kOperands;
    static_assert(A::kBytes + kOperands * B::kBytes <= StageBytes);
    int col = tile.col * kSpread;
    int rows = A::lines(params.a, tile.problem.rows - tile.row);
    int cols = B::lines(params.b[0], tile.problem.cols * kSpread - col);
    auto pipe = pipeline<cute::false_type, cute::false_type>(Role::Producer, 128 * (rows + kOperands * cols));
    if (!cute::elect_one_sync()) return;  // always the same thread, and only its `state` counts
    void const *a = A::map(params.a, rows, 0), *b[kOperands];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOperands; ++i) b[i] = B::map(params.b[i], cols, rank());
    int k = tile.first_step(steps * A::kDepth);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++state, k += A::kDepth) {
      pipe.producer_acquire(state);
      uint64_t* full = pipe.producer_get_barrier(state);
      char* to = stage(state.index());
      A::load(params.a, a, tile, tile.row, k, 0, to, full);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kOperands; ++i)
        B::load(params.b[i], b[i], tile, col, k, rank(), to + A::kBytes + i * B::kBytes, full);
    }
  }

  template <class Tree>
  CUTLASS_DEVICE void produce(typename Tree::Params const& params, State& state, Tiles& tiles) {
    Tile<typename Tree::F> tile{params.problem};
    for (; tile.template find<Cluster>(tiles.index); tiles.advance(cute::elect_one_sync())) {
      tile.template move<Cluster>(rank());
      constexpr unsigned kDepth = Tree::A::kDepth;
      if constexpr (kSummands<Tree> == 1) {
        produce_product<Tree>(params.factors[0], tile, tile.template steps<kDepth>(), state);
        __syncwarp();
      } else {
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = 0; i < kSummands<Tree>; ++i) {
          produce_product<Tree>(params.factors[i], tile, (params.depths[i] + kDepth - 1) / kDepth, state);
          __syncwarp();
        }
      }
    }
    tiles.leave_segment(tile.count());
  }

  // For the rest of the producer's warpgroup: each thread adds the end of its `cp.async`s to the stage's barrier.
  template <class Copy>
  CUTLASS_DEVICE void fill_stage(State& state, Copy copy) {
    auto& barriers = *reinterpret_cast<typename Pipeline::SharedStorage*>(stage(Stages));
    barriers.empty_barrier_[state.index()].wait(state.phase());
    copy(stage(state.index()));
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(barriers.full_barrier_ + state.index()));
    ++state;
  }

  template <class Tree>
  CUTLASS_DEVICE void produce_rows(typename Tree::Params const& params, State& state, Tiles& tiles) {
    Tile<typename Tree::F> tile{params.problem};
    for (; tile.template find<Cluster>(tiles.index); tiles.advance()) {
      tile.template move<Cluster>(rank());
      auto fill = [&](auto copy) { fill_stage(state, copy); };
      Tree::A::gather(params.factors[0].a, tile, threadIdx.x - kProducer - 32, fill);
    }
    tiles.leave_segment(tile.count());
  }

  // Scales lie in any strides, which TMA could not load.
  template <class Tree>
  CUTLASS_DEVICE void produce_scales(typename Tree::Params const& params, State& state, Tiles& tiles) {
    using S = Scaling<Tree>;
    constexpr int kEach = (S::kCount + kCopiers - 1) / kCopiers;
    int first = threadIdx.x - kProducer - 32;
    Tile<typename Tree::F> tile{params.problem};
    for (; tile.template find<Cluster>(tiles.index); tiles.advance()) {
      tile.template move<Cluster>(rank());
      typename S::Cursor cursors[kEach];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kEach; ++i)
        cursors[i] = S::cursor(params, tile, min(first + i * kCopiers, S::kCount - 1));
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = 0; step < tile.template steps<kScaleBlock>(); ++step) {
        unsigned block = S::block(tile, step * kScaleBlock);
        fill_stage(state, [&](char*) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0, number = first; i < kEach; ++i, number += kCopiers) {
            if (number < S::kCount)
              cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(cursors[i].first[block * cursors[i].step],
                                                           scales(state.index())[number]);
          }
        });
      }
    }
    tiles.leave_segment(tile.count());
  }

  // Where `wgmma` finds this warpgroup's operands. The mainloop's instructions take their turns from the other
  // warpgroup's epilogue, so the first stage's descriptors are worked out once, and each step only adds to them.
  template <class Tree>
  struct Operands {
    using A = typename Tree::A;
    using B = typename Tree::B;
    uint64_t a, b;

    CUTLASS_DEVICE Operands(char const* first_stage, int group)
        : a(opaque(A::descriptor(first_stage + (PingPong ? 0 : group * 64 * 128)))),
          b(opaque(B::descriptor(first_stage + A::kBytes))) {}

    // One MMA for one block of rows. A block is 64 rows of this warpgroup's, or 128 shared between the two.
    // It starts at column `col`, which is 0 unless B's lines run along K.
    template <class T, int N>
    CUTLASS_DEVICE void multiply(T (&acc)[N], State state, int block, int slice, bool add, int col = 0) const {
      uint64_t stage = uint64_t(unsigned(state.index())) * (StageBytes / 16);
      wgmma<typename Tree::Mma>(a + stage + block * Tree::F::kBlockRows * 8 + slice * A::kSlice,
                                b + stage + col * 8 + slice * B::kSlice, acc, add,
                                cute::make_int_sequence<N - Tree::F::kTrim / 2>{});
    }
  };

  // For the first `Blocks` blocks of rows. The first step overwrites their accumulators, which then need no zeros.
  template <int Blocks, class Tree, class T, int All, int N>
  CUTLASS_DEVICE void mainloop(T (&acc)[All][N], Operands<Tree> operands, Pipeline& pipe, State& state, int steps) {
    auto step = [&](bool add) {
      pipe.consumer_wait(state);
      if constexpr (Gathers) cutlass::arch::fence_view_async_shared();  // `cp.async` and `wgmma` are in two proxies
      CUTLASS_PRAGMA_UNROLL
      for (auto& block : acc) fence(block);
      cute::warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * Blocks; ++i)
        operands.multiply(acc[i % Blocks], state, i % Blocks, i / Blocks, add || i >= Blocks);
      cute::warpgroup_commit_batch();
    };
    step(false);
    State previous = state;
    CUTLASS_PRAGMA_NO_UNROLL
    for (++state; --steps; ++state) {
      step(true);
      cute::warpgroup_wait<1>();
      pipe.consumer_release(previous);
      previous = state;
    }
    if (PingPong) NamedBarrier::arrive(256, uint32_t(1 - group));
    cute::warpgroup_wait<0>();
    CUTLASS_PRAGMA_UNROLL
    for (auto& block : acc) fence(block);
    pipe.consumer_release(previous);
  }

  // The fp8 MMA keeps only about 14 bits of its sum, so each stage's products are added up in float32, times any
  // block scales. A piece is one MMA's: a block of rows, or half of one that would not fit the registers twice.
  template <class Tree, int Blocks, int N>
  CUTLASS_DEVICE void promoting_mainloop(float (&acc)[Blocks][N], Operands<Tree> operands, Pipeline& pipe, State& state,
                                         int steps) {
    using S = Scaling<Tree>;
    static_assert(!S::kAny || Cluster == 1, "one thread would release a stage whose scales others still read");
    constexpr int kPiece = sizeof(typename Tree::Mma::CRegisters) / 4, kPieces = N / kPiece;
    constexpr int kRun = S::kRun, kRuns = kRun > 1 ? (2 * N + kRun - 1) / kRun : 1;
    Choose<same<typename Tree::A::Element, int8_t>, int, float> partial[kPiece] = {};
    int row = threadIdx.x % Tree::F::kThreads / 32 * 16 + threadIdx.x % 32 / 4;
    pipe.consumer_wait(state);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      State current = state;
      float const* scale = scales(current.index());
      CUTLASS_PRAGMA_UNROLL
      for (int piece = 0; piece < Blocks * kPieces; ++piece) {
        int block = piece / kPieces, first = piece % kPieces * kPiece;
        bool is_last = piece == Blocks * kPieces - 1;
        fence(partial);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int slice = 0; slice < 4; ++slice) operands.multiply(partial, current, block, slice, slice > 0, 2 * first);
        cute::warpgroup_commit_batch();
        float factors[2][kRuns];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kRuns; ++i) {
          float of_row = Tree::kScaledRows ? scale[block * Tree::F::kBlockRows + row + i % 2 * 8] : 1.f;
          factors[i % 2][i / 2] = Tree::kScaledCols > 1 ? of_row * scale[S::kRows + i / 2] : of_row;
        }
        if (is_last) {  // waiting here, under the MMAs, is worth a tenth of the time
          ++state;
          if (step + 1 < steps) pipe.consumer_wait(state);
        }
        cute::warpgroup_wait<0>();
        fence(partial);
        if (is_last && kRun > 1) pipe.consumer_release(current);
        CUTLASS_PRAGMA_UNROLL
        for (int i = first; i < first + kPiece; ++i) {
          int h = i / 2 % 2, col = i / 4 * 8 + i % 2;
          float factor = factors[h][kRun > 1 ? col / kRun : 0];
          if constexpr (kRun == 1) factor *= scale[S::kRows + threadIdx.x % 4 * 2 + col];
          acc[block][i] += partial[i - first] * factor;
        }
        if (is_last && kRun == 1) pipe.consumer_release(current);
      }
    }
    if (PingPong) NamedBarrier::arrive(256, uint32_t(1 - group));
  }

  struct Progress {
    Tiles tiles;
    State state;
    Rings rings;
  };

  template <class Tree>
  CUTLASS_DEVICE void consume(typename Tree::Params const& params, Pipeline& pipe, Progress& now) {
    using Element = typename Tree::A::Element;
    using F = typename Tree::F;
    // Half of the groups leave a block empty. With two mainloops and an epilogue that loops, ptxas serialises MMAs.
    constexpr bool kShortens = F::kBlocks > 1 && F::kRaggedRows && Tree::kUnroll == F::kBlocks * F::kChunks;
    Tile<F> tile{params.problem, shared, warp, now.rings};
    Operands<Tree> operands(stage(0), group);
    for (; tile.template find<Cluster>(now.tiles.index); now.tiles.advance()) {
      int steps = tile.template steps<Tree::A::kDepth>();
      if (PingPong && now.tiles.turn % 2 != group) {
        now.state.advance(steps);
        continue;
      }
      now.state.index_ = shuffle(now.state.index_, 0);  // or ptxas may keep the descriptors out of uniform registers
      tile.template move<Cluster>(rank());
      Tree tree{params};
      begin_tile(tree, tile);
      typename Tree::Product product;
      if (PingPong) NamedBarrier::sync(256, uint32_t(group));
      if constexpr (same<Element, e4m3> || same<Element, e5m2> || ScaleCount > 0)
        promoting_mainloop(product.registers, operands, pipe, now.state, steps);
      else if (kShortens && !tile.has_row(tile.row + F::kRows - F::kBlockRows))
        mainloop<F::kBlocks - kShortens>(product.registers, operands, pipe, now.state, steps);
      else
        mainloop<F::kBlocks>(product.registers, operands, pipe, now.state, steps);
      visit_tile(tree, tile, product);
    }
    now.tiles.leave_segment(tile.count()), now.rings = tile.rings;
  }

  template <class Segments>
  CUTLASS_DEVICE void produce_all(Segments const& segments, State& state, Tiles& tiles) {
    for (int i = 0; i < segments.size(); ++i) produce<typename Segments::Tree>(segments[i], state, tiles);
  }
  template <class Segments>
  CUTLASS_DEVICE void copy_all(Segments const& segments, State& state, Tiles& tiles) {
    if constexpr (kCopiers > 0) {
      for (int i = 0; i < segments.size(); ++i) {
        if constexpr (Gathers) produce_rows<typename Segments::Tree>(segments[i], state, tiles);
        else produce_scales<typename Segments::Tree>(segments[i], state, tiles);
      }
      cute::cp_async_fence();
      cute::cp_async_wait<0>();
    }
  }
  template <class Segments>
  CUTLASS_DEVICE void consume_all(Segments const& segments, Pipeline& pipe, Progress& now) {
    for (int i = 0; i < segments.size(); ++i) consume<typename Segments::Tree>(segments[i], pipe, now);
    // The next tree lays out the scratch in its own way.
    cute::tma_store_wait<0>();
    cute::tma_store_fence();
    __syncwarp();
  }
};

template <class Kernel, class... Segments>
CUTLASS_DEVICE void run_hopper(unsigned counter, Segments const&... segments) {
  using Role = typename Kernel::Role;
  // The largest tiles need every register. A producer can do with 24 if it has only one segment.
  constexpr bool kLarge = ((Segments::kSingle && sizeof(typename Segments::Tree::Product) > 4 * 128) && ...);
  constexpr int kShared = 3 * 168, kConsumer = sizeof...(Segments) == 1 && kLarge && !Kernel::kCopiers ? 240 : 232;
  Kernel kernel;
  typename Kernel::Tiles tiles{kernel.ring(), counter};
  bool is_producer = kernel.warp == Kernel::kProducer / 32 && cute::elect_one_sync();
  if (is_producer) {
    tiles.initialise();
    auto prefetch = [](auto const& list) {
      if (list.size() > 0) list[0].factors[0].a.prefetch(), list[0].factors[0].b[0].prefetch();
    };
    (prefetch(segments), ...);
  }
  // By one thread: if many do it at once, compute-sanitizer's synccheck loses track of the barriers.
  constexpr int kLoadBarriers = cute::max(0, Segments::Tree::kLoadBarriers...);
  if (threadIdx.x == 0) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8 * kLoadBarriers; ++i) load_barrier(kernel.shared, i % 8, i / 8).init(1);
  }
  auto pipe = kernel.template pipeline<cute::true_type, cute::true_type>(Role::Consumer);
  cute::cluster_sync();
  tiles.begin(is_producer);

  if (kernel.group == Kernel::kProducer / 128) {
    cutlass::arch::warpgroup_reg_dealloc<kShared - 2 * kConsumer>();
    auto state = cutlass::make_producer_start_state<typename Kernel::Pipeline>();
    if (kernel.warp == Kernel::kProducer / 32) {
      (kernel.produce_all(segments, state, tiles), ...);
      auto tail = kernel.template pipeline<cute::false_type, cute::false_type>(Role::Producer);
      if (cute::elect_one_sync()) tiles.finish(), tail.producer_tail(state);
    } else {
      (kernel.copy_all(segments, state, tiles), ...);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumer>();
    typename Kernel::Progress now{tiles};
    if (kernel.group == 1) NamedBarrier::arrive(256, 0u);
    (kernel.consume_all(segments, pipe, now), ...);
  }
}

}  // namespace evtc
