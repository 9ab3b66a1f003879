// Hopper's sweep over keys that also gives dq, so that the backward takes five products and not seven.
//
// Each step's gradient of the scores goes through shared memory, and each warpgroup multiplies all of it by K for one
// piece of dq, 64 by 64. A spare warp adds that piece to a float32 sum in global memory. The tiles of keys do so in
// their order, which a count beside each piece enforces, so the bits are the same on every run.
#include "attention_hopper.cuh"
#include "attention_pieces.cuh"

namespace evtc {

// Shared memory holds two steps' gradients of the scores, three pieces on their way out, and then the engine's own.
template <class Tree, int Stages>
struct DqEngine : HopperEngine<Tree, Stages, true> {
  using Base = HopperEngine<Tree, Stages, true>;
  using F = typename Tree::F;
  using Scores = Panel<F::kRows, F::kCols>;
  using Piece = float[kPieceSize / 128];
  static constexpr int kAdders = 3, kPieceBytes = 4 * kPieceSize;
  static constexpr int kOwnBytes = 2 * Scores::kBytes + kAdders * kPieceBytes;
  struct Barriers { cutlass::arch::ClusterBarrier full[kAdders], empty[kAdders]; };

  static_assert(sizeof(typename Base::Barriers) + sizeof(Barriers) <= 384);

  OrderedScheduler tiles;
  unsigned count = 0;  // the steps so far, modulo 6. Step c's pieces are 2c, from warpgroup 1, and then 2c + 1

  CUTLASS_DEVICE DqEngine(unsigned* next) : Base{0, shared_memory() + kOwnBytes}, tiles{this->barriers.tiles, next} {}
  CUTLASS_DEVICE Barriers& pieces() const { return *reinterpret_cast<Barriers*>(&this->barriers + 1); }
  CUTLASS_DEVICE Scores scores(unsigned step) const { return {this->shared - kOwnBytes + step % 2 * Scores::kBytes}; }
  CUTLASS_DEVICE char* slot(unsigned i) const { return this->shared - kAdders * kPieceBytes + i * kPieceBytes; }
  CUTLASS_DEVICE void next_step() { count = count == 5 ? 0 : count + 1; }

  // The consumers

  CUTLASS_DEVICE void share(Weights<Tree> const& weights) const {
    unsigned lane = threadIdx.x % 32;
    char* row = scores(count).memory + (16 * this->warp + lane % 16) * 128;
    CUTLASS_PRAGMA_UNROLL
    for (int slice = 0; slice < F::kCols / 16; ++slice) {
      char* to = row + slice / 4 * Scores::kBoxBytes + ((slice % 4 * 2 + lane / 16) ^ lane % 8) * 16;
      uint32_t const* w = weights.words + 4 * slice;
      cute::SM90_U32x4_STSM_N::copy(w[0], w[1], w[2], w[3], *reinterpret_cast<cute::uint128_t*>(to));
    }
    cute::tma_store_fence();
  }
  // The warpgroups halve a step's queries if it has 128, and otherwise the head.
  CUTLASS_DEVICE void multiply_piece(Piece& piece, unsigned step) const {
    constexpr bool kByQueries = F::kCols == 128;
    int half = this->group * Scores::kBoxBytes;
    Scores left{scores(step).memory + kByQueries * half}, right{this->shared + !kByQueries * half + this->afresh()};
    CUTLASS_PRAGMA_UNROLL
    for (int slice = 0; slice < F::kRows / 16; ++slice)
      wgmma<typename Tree::Transposed>(left.rows(slice), right.rows(slice), piece, slice > 0,
                                       cute::make_int_sequence<kPieceSize / 128>{});
  }
  CUTLASS_DEVICE void send(Piece const& piece, unsigned step) const {
    unsigned number = 2 * step + 1 - this->group, i = number % kAdders;
    pieces().empty[i].wait(number / kAdders % 2 ^ 1);
    auto* to = reinterpret_cast<float4*>(slot(i)) + threadIdx.x % 128;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kPieceSize / 128; r += 4) to[32 * r] = {piece[r], piece[r + 1], piece[r + 2], piece[r + 3]};
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) pieces().full[i].arrive();
  }

  // The adders: one thread for each slot

  CUTLASS_DEVICE void add_pieces(typename Tree::Params const& params, unsigned mine) {
    Tile<F> tile{params.problem};
    unsigned steps = (params.problem.cols + F::kCols - 1) / F::kCols, ahead = mine, phase = 0;
    each_tile<Tree, true>(params, tile, tiles, [&](Course<Tree> course) {
      int rank = tile.row / F::kRows;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int round = 0; round < course.rounds(); ++round) {
        CUTLASS_PRAGMA_NO_UNROLL
        for (int head = 0; head < course.heads; ++head, ahead -= 2 * course.span()) {
          CUTLASS_PRAGMA_NO_UNROLL
          for (; ahead < 2 * course.span(); ahead += kAdders, phase ^= 1) {
            unsigned step = course.col(round + ahead / 2) / F::kCols;
            unsigned piece = ((tile.number * course.heads + head) * steps + step) * 2 + 1 - ahead % 2;
            if constexpr (Tree::kListed) rank = course.list[1 + steps + step];
            if (rank > 0) wait_for_count(params.counts + 1 + piece, rank);
            pieces().full[mine].wait(phase);
            if (rank >= 0) add_piece(params.pieces + int64_t(piece) * kPieceSize, slot(mine), rank == 0);
            cute::tma_store_wait<0>();
            pieces().empty[mine].arrive();
            if (rank >= 0) set_count(params.counts + 1 + piece, rank + 1);
          }
        }
      }
    });
  }

 private:
  static CUTLASS_DEVICE void wait_for_count(unsigned const* count, unsigned wanted) {
    for (unsigned seen = 0; seen != wanted;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
  static CUTLASS_DEVICE void add_piece(float* to, char const* from, bool is_first) {
    if (is_first) cute::SM90_BULK_COPY_S2G::copy(from, to, kPieceBytes);
    else
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                   "r"(cute::cast_smem_ptr_to_uint(from)), "n"(kPieceBytes) : "memory");
    cute::tma_store_arrive();
  }
  // `tma_store_wait` waits only until the source has been read.
  static CUTLASS_DEVICE void set_count(unsigned* count, unsigned value) {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
  }
};

// A warpgroup's turn has a step's last three products and the next step's first two, and hides the other's arithmetic.
// The turns also order their use of each other's weights. Warpgroup 0 goes first, so its piece is that of the step
// before, which in a tile's first step it drops. It holds the turn between tiles.
template <class Tree, class Engine>
CUTLASS_DEVICE void backward_with_dq(Engine& engine, typename Tree::Params const& params, Tile<typename Tree::F>& tile,
                                     Course<Tree> course) {
  using F = typename Tree::F;
  float first[Tree::Shape::template kWidth<0> / 2] = {}, second[Tree::Shape::template kWidth<1> / 2] = {};
  bool has_piece = engine.group == 1;
  engine.begin(tile, course);
  if (engine.group == 1) engine.take_turn();
  each_step<Tree>(params, tile, course, [&](Tree& tree, bool is_plain, bool) {
    typename Tree::Product product;
    engine.template wait<0>();
    engine.issue([&] { engine.template multiply<0>(product.registers[0]); });
    engine.template wait<1>();
    engine.issue([&] { engine.template multiply<1>(product.registers[0] + F::kCols / 2); });
    engine.pass_turn();
    engine.template settle<0>(product.registers[0]);

    Weights<Tree> weights[2];
    weigh<true, true>(tree, tile, product, is_plain, weights);
    if (engine.group == 0) sync_tile<128>();  // its own last piece read what it overwrites
    engine.share(weights[0]);

    typename Engine::Piece piece = {};
    unsigned step = engine.count + (engine.group ? 0 : 5);
    engine.take_turn();
    engine.issue([&] { engine.multiply_piece(piece, step); }, piece);
    engine.issue([&] { engine.template accumulate<0>(first, weights[0].words); }, first);
    engine.issue([&] { engine.template accumulate<1>(second, weights[1].words); }, second);
    engine.template settle<2>(piece);
    if (has_piece) engine.send(piece, step);
    engine.template settle<1>(first);
    engine.template release<0>();
    engine.template settle<0>(second);
    engine.template release<1>();
    engine.next_step(), has_piece = true;
  });
  engine.pass_turn();
  if (engine.group == 0) {
    typename Engine::Piece piece = {};
    engine.take_turn();
    engine.issue([&] { engine.multiply_piece(piece, engine.count + 5); }, piece);
    engine.template settle<0>(piece);
    engine.release_resident();
    engine.send(piece, engine.count + 5);
  } else {
    engine.release_resident();
  }
  store_sum<0, Tree, Engine>(params, tile, first, {params.scale, params.scale});
  store_sum<1, Tree, Engine>(params, tile, second, {1.f, 1.f});
}

template <class Tree, int Stages>
CUTLASS_DEVICE void run_sweep_with_dq(unsigned, typename Tree::Params const& params) {
  DqEngine<Tree, Stages> engine(params.counts);
  if (engine.warp == 8 && cute::elect_one_sync()) {
    engine.tiles.ring.initialise();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < engine.kAdders; ++i) engine.pieces().full[i].init(4), engine.pieces().empty[i].init(1);
    engine.initialise(params);
  }
  __syncthreads();
  follow_previous_kernel();

  if (engine.group == 2) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (cute::elect_one_sync()) {
      engine.tiles.template advance<true>(true);
      if (engine.warp == 8) engine.produce(params, engine.tiles);
      else engine.add_pieces(params, engine.warp - 9);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Tile<typename Tree::F> tile{params.problem, engine.shared + engine.kPanelBytes, engine.warp};
    engine.tiles.template advance<false>(false);
    each_tile<Tree, false>(params, tile, engine.tiles,
                           [&](Course<Tree> course) { backward_with_dq<Tree>(engine, params, tile, course); });
  }
}

}  // namespace evtc
