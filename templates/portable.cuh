// The GEMM for any GPU from Ampere on: `cp.async` into a ring of stages, and `mma.sync`. Four warps take a tile,
// one above another as in a Hopper warpgroup, so that each holds whole rows of it. Shared memory's bandwidth is the
// limit, so a thread block may take two tiles side by side, which share A.
#include <cute/arch/mma_sm80.hpp>

#include "portable_operand.cuh"
#include "scales.cuh"
#include "visit.cuh"

namespace evtc {

template <int Threads>
CUTLASS_DEVICE void sync_tile() {
  if (threadIdx.x < Threads) __barrier_sync_count(1, Threads);
  else __barrier_sync_count(2, Threads);
}

using Words = Vector<uint32_t, 4>;

// Multiplies 32 bytes of K on the tensor cores: `a` by the 8 columns of B in that `half` of `b`.
template <class Atom>
struct TensorCores {
  template <class T>
  static CUTLASS_DEVICE Words prepare(Words words) {
    if constexpr (same<T, float>) {
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t& word : words.values)
        word = cutlass::NumericConverter<cutlass::tfloat32_t, float>{}(__uint_as_float(word)).storage;
    }
    return words;
  }
  template <class T>
  static CUTLASS_DEVICE void multiply(T* d, Words const& a, Words const& b, int half) {
    Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1], d[0], d[1], d[2], d[3]);
  }
};

// fp8 widens exactly to float16, whose MMA every GPU has and which accumulates in full float32.
struct WidenedFp8 {
  using Atom = cute::SM80_16x8x16_F32F16F16F32_TN;

  template <class T>
  static CUTLASS_DEVICE Pair<Words> prepare(Words words) {
    Pair<Words> halves;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      // e5m2 is float16's high byte.
      uint2 wide = {__byte_perm(words[i], 0, 0x1404), __byte_perm(words[i], 0, 0x3424)};
      if constexpr (same<T, e4m3> && kConvertsFp8)
        wide = bit_cast<uint2>(cutlass::NumericArrayConverter<f16, T, 4>{}(bit_cast<cutlass::Array<T, 4>>(words[i])));
      else if constexpr (same<T, e4m3>)
        wide = {e4m3_as_f16(wide.x), e4m3_as_f16(wide.y)};
      halves[0][i] = wide.x, halves[1][i] = wide.y;
    }
    return halves;
  }
  static CUTLASS_DEVICE void multiply(float* d, Pair<Words> const& a, Pair<Words> const& b, int half) {
    TensorCores<Atom>::multiply(d, a[0], b[0], half);
    TensorCores<Atom>::multiply(d, a[1], b[1], half);
  }
};

// True float32, with each thread on the points that an MMA would give it.
struct FloatUnits {};

// The ring of stages, which lies after the warps' scratch. A stage holds A, then each tile's operands of B.
template <class Tree, int Sides, int Stages, int StageBytes>
struct Ring {
  using A = typename Tree::A;
  using B = typename Tree::B;
  static constexpr int kOperands = kOperandsOf<Tree>;
  static constexpr int kSpread = Tree::kParts / kOperands;  // interleaved parts are one operand, twice as wide
  static_assert(A::kBytes + Sides * kOperands * B::kBytes <= StageBytes);
  Tile<typename Tree::F> const& tile;
  typename Tree::Params const& params;
  char* memory;
  int side, k_left, summand = 0;
  typename A::Cursor a;
  typename B::Cursor b[kOperands];

  CUTLASS_DEVICE Ring(Tile<typename Tree::F> const& tile, typename Tree::Params const& params)
      : tile(tile), params(params) {
    memory = tile.shared + 4 * Sides * Tree::F::kScratch, side = tile.warp / 4 % Sides;
    start();
  }

  // Points the cursors at the next product's operands.
  CUTLASS_DEVICE void start() {
    auto const& factors = params.factors[summand];
    int k = tile.first_k(), col = tile.col * kSpread;
    if constexpr (kSummands<Tree> > 1) k_left = params.depths[summand++];
    else k_left = min(tile.end_k() - k, tile.template steps<A::kDepth>() * A::kDepth);
    a.start(tile.template matrix<typename A::Element>(factors.a) + tile.row * factors.a.row + k * factors.a.step,
            factors.a.row, factors.a.step, tile.rows() - tile.row);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      auto const& part = factors.b[i];
      b[i].start(tile.template matrix<typename B::Element>(part) + col * part.col + k * part.step, part.col, part.step,
                 tile.cols() * kSpread - col);
    }
  }

  CUTLASS_DEVICE A left(int stage) const { return {memory + stage * StageBytes}; }
  // The operand that holds column `col` of the parts side by side, at `col % B::kExtent`.
  CUTLASS_DEVICE B right(int stage, int col) const {
    return {left(stage).memory + A::kBytes + (side * kOperands + col / B::kExtent) * B::kBytes};
  }

  // Copies one slice of the next step of K.
  template <int Slices>
  CUTLASS_DEVICE void fetch(int stage, int slice) {
    left(stage).template fill<Slices>(slice, a, k_left);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOperands; ++i) right(stage, i * B::kExtent).template fill<Slices>(slice, b[i], k_left);
    if (slice < Slices - 1) return;
    cute::cp_async_fence();
    k_left -= A::kDepth;
    a.advance();
    CUTLASS_PRAGMA_UNROLL
    for (auto& part : b) part.advance();
    if (kSummands<Tree> > 1 && k_left <= 0 && summand < kSummands<Tree>) start();
  }

  static CUTLASS_DEVICE void wait() {
    cute::cp_async_wait<Stages - 2>();
    __syncthreads();
  }
  static CUTLASS_DEVICE int next(int stage) { return stage == Stages - 1 ? 0 : stage + 1; }
  static CUTLASS_DEVICE int previous(int stage) { return stage ? stage - 1 : Stages - 1; }
};

template <class Multiplier, int Sides, int Stages, int StageBytes>
struct Portable {
  template <class Tree>
  static CUTLASS_DEVICE void run(Tree& tree, Tile<typename Tree::F>& tile, typename Tree::Params const& params) {
    tile.template move<1, Sides>(tile.warp / 4);
    begin_tile(tree, tile);
    Ring<Tree, Sides, Stages, StageBytes> ring(tile, params);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int stage = 0; stage < Stages - 1; ++stage) ring.template fetch<1>(stage, 0);
    typename Tree::Product product;
    int steps = tile.template steps<Tree::A::kDepth>(), row = 16 * tile.warp_in_tile();
    if constexpr (same<Multiplier, FloatUnits>) float_mainloop(product.registers, ring, steps, row);
    else if constexpr (Scaling<Tree>::kAny) scaled_mainloop<Tree>(product.registers, ring, steps, row);
    else mainloop(product.registers, ring, steps, row);
    cute::cp_async_wait<0>();
    if (Sides == 1 || tile.has_col(tile.col)) visit_tile(tree, tile, product);
  }

  // A slice is 32 bytes of K. Its first registers are read a slice ahead, so MMAs are at hand across each barrier.
  template <class T, int Blocks, int Registers, class R>
  static CUTLASS_DEVICE void mainloop(T (&acc)[Blocks][Registers], R& ring, int steps, int row) {
    using A = typename R::A;
    using B = typename R::B;
    constexpr int kSlice = 2 * A::kUnit, kSlices = A::kDepth / kSlice;
    constexpr int kWidth = Registers / 8, kEarly = kWidth < 4 ? kWidth : 4;  // in 16 columns
    struct Slice { Words left[Blocks], right[kWidth]; } now, ahead;
    auto read_right = [&](int stage, int slice, int i) {
      return ring.right(stage, 16 * i).template fragment<false>(0, 16 * i % B::kExtent, slice * kSlice);
    };
    auto read_ahead = [&](int stage, int slice) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Blocks; ++i)
        ahead.left[i] = ring.left(stage).template fragment<true>(row, 64 * i, slice * kSlice);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kEarly; ++i) ahead.right[i] = read_right(stage, slice, i);
    };

    ring.wait();
    read_ahead(0, 0);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0, stage = 0; step < steps; ++step, stage = ring.next(stage)) {
      CUTLASS_PRAGMA_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        now = ahead;
        CUTLASS_PRAGMA_UNROLL
        for (int i = kEarly; i < kWidth; ++i) now.right[i] = read_right(stage, slice, i);
        if (slice < kSlices - 1) {
          read_ahead(stage, slice + 1);
          ring.template fetch<kSlices - 1>(ring.previous(stage), slice);
        } else {
          ring.wait();
          read_ahead(ring.next(stage), 0);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kWidth * Blocks * 2; ++i) {
          int half = i % 2, block = i / 2 % Blocks, group = i / (2 * Blocks);
          Multiplier::multiply(reinterpret_cast<MmaRegister<T>*>(acc[block] + 8 * group + 4 * half),
                               Multiplier::template prepare<typename A::Element>(now.left[block]),
                               Multiplier::template prepare<typename B::Element>(now.right[group]), half);
        }
      }
    }
  }

  // Each MMA's results go through a whole step alone, and are then added to the accumulator times their scales.
  template <class Tree, int Blocks, int Registers, class R>
  static CUTLASS_DEVICE void scaled_mainloop(float (&acc)[Blocks][Registers], R& ring, int steps, int row) {
    using A = typename R::A;
    using B = typename R::B;
    using S = Scaling<Tree>;
    using Partial = Choose<same<typename A::Element, int8_t>, int, float>;
    constexpr int kSlice = 2 * A::kUnit, kSlices = A::kDepth / kSlice;
    int lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0, stage = 0; step < steps; ++step, stage = ring.next(stage)) {
      ring.wait();
      ring.template fetch<1>(ring.previous(stage), 0);
      auto scale = [&](bool exists, int number) {
        if (!exists || ring.tile.end_k() == 0) return 1.f;
        auto cursor = S::cursor(ring.params, ring.tile, number);
        return cursor.first[S::block(ring.tile, step * A::kDepth) * cursor.step];
      };
      // Each lane looks up one in 32 of the columns' scales.
      constexpr int kHeld = (S::kCount - S::kRows + 31) / 32;
      float of_cols[kHeld ? kHeld : 1] = {1.f};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i) of_cols[i] = scale(true, min(S::kRows + 32 * i + lane, S::kCount - 1));
      CUTLASS_PRAGMA_UNROLL
      for (int block = 0; block < Blocks; ++block) {
        float of_rows[2];
        Words left[kSlices];
        CUTLASS_PRAGMA_UNROLL
        for (int h = 0; h < 2; ++h) of_rows[h] = scale(Tree::kScaledRows, 64 * block + row + 8 * h + lane / 4);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSlices; ++i)
          left[i] = ring.left(stage).template fragment<true>(row, 64 * block, i * kSlice);
        CUTLASS_PRAGMA_UNROLL
        for (int col = 0; col < 2 * Registers; col += 16) {
          Partial partial[8] = {};
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 2 * kSlices; ++i) {
            Words right = ring.right(stage, col).template fragment<false>(0, col % B::kExtent, i / 2 * kSlice);
            Multiplier::multiply(reinterpret_cast<MmaRegister<Partial>*>(partial + i % 2 * 4),
                                 Multiplier::template prepare<typename A::Element>(left[i / 2]),
                                 Multiplier::template prepare<typename B::Element>(right), i % 2);
          }
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 8; ++i) {
            int source = (S::kRun > 1 ? col : col + i / 4 * 8 + lane % 4 * 2 + i % 2) / S::kRun % 32;
            float of_col = kHeld ? shuffle(of_cols[col / S::kRun / 32], source) : 1.f;
            acc[block][col / 2 + i] += partial[i] * (of_rows[i / 2 % 2] * of_col);
          }
        }
      }
    }
  }

  template <int Blocks, int Registers, class R>
  static CUTLASS_DEVICE void float_mainloop(float (&acc)[Blocks][Registers], R& ring, int steps, int row) {
    int lane = threadIdx.x % 32;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0, stage = 0; step < steps; ++step, stage = ring.next(stage)) {
      ring.wait();
      ring.template fetch<1>(ring.previous(stage), 0);
      CUTLASS_PRAGMA_NO_UNROLL  // unrolled, it gets more conflicts between register banks
      for (int k = 0; k < R::A::kDepth; k += 4) {
        Vector<float, 4> left[2 * Blocks];
        CUTLASS_PRAGMA_UNROLL
        for (int r = 0; r < 2 * Blocks; ++r)
          left[r] = ring.left(stage).template block<1>(row + r / 2 * 64 + r % 2 * 8 + lane / 4, k)[0];
        CUTLASS_PRAGMA_UNROLL
        for (int col = 0; col < 2 * Registers; col += 8) {
          auto right = ring.right(stage, col).template block<2>(col % R::B::kExtent + lane % 4 * 2, k);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 16 * Blocks; ++i) {
            int r = i % (2 * Blocks), e = i / (2 * Blocks) % 2, along = i / (4 * Blocks);
            acc[r / 2][col / 2 + r % 2 * 2 + e] += left[r][along] * right[e][along];
          }
        }
      }
    }
  }
};

}  // namespace evtc
