// The GEMM for any GPU from Ampere on: `cp.async` into a ring of stages, and `mma.sync`. A thread block takes one
// tile. Its four warps lie one above another, as in a Hopper warpgroup, so that each holds whole rows of the tile.
#include <cute/arch/mma_sm80.hpp>

#include "portable_operand.cuh"
#include "visit.cuh"

namespace evtc {

template <int Threads>
CUTLASS_DEVICE void sync_tile() { __syncthreads(); }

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
      uint2 wide = {__byte_perm(words[i], 0, 0x1404), __byte_perm(words[i], 0, 0x3424)};  // e5m2 is float16's first byte
      if constexpr (same<T, e4m3>)
        wide = bit_cast<uint2>(cutlass::NumericArrayConverter<f16, T, 4>{}(bit_cast<cutlass::Array<T, 4>>(words[i])));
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

// `Bytes` of K make a step. The stages lie after the warps' scratch.
template <class Multiplier, int Bytes, int Stages, int StageBytes>
struct Portable {
  static constexpr int kSlices = same<Multiplier, FloatUnits> ? 1 : Bytes / 32;

  template <class Tree>
  static CUTLASS_DEVICE void run(Tree& tree, Tile<typename Tree::F>& tile, typename Tree::Params const& params) {
    using F = typename Tree::F;
    using A = typename Tree::A;
    using B = typename Tree::B;
    using TA = typename A::Element;
    using TB = typename B::Element;
    constexpr int kDepth = Bytes / sizeof(TA), kOperands = sizeof(params.b) / sizeof(params.b[0]);
    constexpr int kSpread = Tree::kParts / kOperands;  // interleaved parts are one operand, twice as wide
    static_assert(A::kBytes + kOperands * B::kBytes <= StageBytes);
    auto stage = [&](int index) { return tile.shared + 4 * F::kScratch + index * StageBytes; };

    auto const& problem = params.problem;
    int k = tile.first_k(), col = tile.col * kSpread, steps = problem.steps;
    int k_left = min(problem.depth - k, steps * kDepth);
    typename A::Cursor a;
    typename B::Cursor b[kOperands];
    a.start(tile.template matrix<TA>(params.a) + tile.row * params.a.row + k * params.a.step, params.a.row,
            params.a.step, problem.rows - tile.row);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      auto const& part = params.b[i];
      b[i].start(tile.template matrix<TB>(part) + col * part.col + k * part.step, part.col, part.step,
                 problem.cols * kSpread - col);
    }

    // The copies of a step are spread among the MMAs of an earlier one, a slice at a time.
    auto fetch = [&](int index, int slice) {
      A{stage(index)}.template fill<kSlices>(slice, a, k_left);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kOperands; ++i)
        B{stage(index) + A::kBytes + i * B::kBytes}.template fill<kSlices>(slice, b[i], k_left);
      if (slice < kSlices - 1) return;
      cute::cp_async_fence();
      k_left -= kDepth;
      a.advance();
      CUTLASS_PRAGMA_UNROLL
      for (auto& part : b) part.advance();
    };

    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < Stages - 1; ++step) {
      CUTLASS_PRAGMA_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) fetch(step, slice);
    }
    typename Tree::Product product;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0, index = 0; step < steps; ++step, index = index == Stages - 1 ? 0 : index + 1) {
      cute::cp_async_wait<Stages - 2>();
      __syncthreads();
      multiply<kDepth, kOperands, B>(product.registers, A{stage(index)}, stage(index) + A::kBytes, 16 * tile.warp,
                                     [&](int slice) { fetch(index ? index - 1 : Stages - 1, slice); });
    }
    cute::cp_async_wait<0>();
    visit_tile(tree, tile, product);
  }

  template <int Depth, int Operands, class B, class A, class T, int Blocks, int Registers, class Fetch>
  static CUTLASS_DEVICE void multiply(T (&acc)[Blocks][Registers], A a, char* b, int row, Fetch fetch) {
    constexpr int kCols = 2 * Registers / Operands;
    auto operand = [&](int col) { return B{b + col / kCols * B::kBytes}; };
    if constexpr (same<Multiplier, FloatUnits>) {
      int lane = threadIdx.x % 32;
      fetch(0);
#pragma unroll 2
      for (int k = 0; k < Depth; k += 4) {
        // A is read a float at a time: a vector would fix each value's register bank, against its accumulator's.
        float left[2 * Blocks][4];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8 * Blocks; ++i)
          left[i / 4][i % 4] = *static_cast<float volatile*>(a.at(row + i / 8 * 64 + i / 4 % 2 * 8 + lane / 4, k + i % 4));
        CUTLASS_PRAGMA_UNROLL
        for (int col = 0; col < 2 * Registers; col += 8) {
          auto right = operand(col).template block<2>(col % kCols + lane % 4 * 2, k);
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 16 * Blocks; ++i) {
            int r = i % (2 * Blocks), e = i / (2 * Blocks) % 2, step = i / (4 * Blocks);
            acc[r / 2][col / 2 + r % 2 * 2 + e] += left[r][step] * right[e][step];
          }
        }
      }
    } else {
      using Register = Choose<same<T, float>, float, uint32_t>;
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < Depth; k += 2 * A::kUnit) {
        decltype(Multiplier::template prepare<typename A::Element>({})) left[Blocks];
        CUTLASS_PRAGMA_UNROLL
        for (int block = 0; block < Blocks; ++block)
          left[block] = Multiplier::template prepare<typename A::Element>(a.template fragment<true>(row + 64 * block, k));
        CUTLASS_PRAGMA_UNROLL
        for (int col = 0; col < 2 * Registers; col += 16) {
          auto right = Multiplier::template prepare<typename B::Element>(operand(col).template fragment<false>(col % kCols, k));
          if (col == 2 * Registers - 16) fetch(k / (2 * A::kUnit));
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < 2 * Blocks; ++i)
            Multiplier::multiply(reinterpret_cast<Register*>(acc[i / 2] + col / 2 + i % 2 * 4), left[i / 2], right, i % 2);
        }
      }
    }
  }
};

template <class Kernel, class... Trees>
CUTLASS_DEVICE void run(typename Trees::Params const&... params) {
  run_one_tile<Kernel, Trees...>(blockIdx.x, params...);
}

}  // namespace evtc
