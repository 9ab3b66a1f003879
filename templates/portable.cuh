// The GEMM for any GPU from Ampere on: `cp.async` into a ring of stages, and `mma.sync`. A thread block takes one
// tile. Its four warps lie one above another, as in a Hopper warpgroup, so that each holds whole rows of the tile.
#include <cute/arch/mma_sm80.hpp>

#include "portable_operand.cuh"
#include "visit.cuh"

namespace evtc {

template <int Threads>
CUTLASS_DEVICE void sync_tile() { __syncthreads(); }

using Words = Vector<uint32_t, 4>;

// Multiplies 32 bytes of K on the tensor cores: `a` by the 8 columns of B in registers `half` and `half + 2`.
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
    Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[half], b[half + 2], d[0], d[1], d[2], d[3]);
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
    auto stage = [](int index) { return shared_memory() + 4 * F::kScratch + index * StageBytes; };

    int steps = params.problem.steps;
    auto fetch = [&](int step, int index) {
      if (step < steps) {
        int k = tile.first_k() + step * kDepth, k_left = params.problem.depth - k, col = tile.col * kSpread;
        auto const& a = params.a;
        A{stage(index)}.fill(tile.template matrix<TA>(a) + tile.row * a.row + k * a.step, a.row, a.step,
                             params.problem.rows - tile.row, k_left);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kOperands; ++i) {
          auto const& b = params.b[i];
          B{stage(index) + A::kBytes + i * B::kBytes}.fill(tile.template matrix<TB>(b) + col * b.col + k * b.step,
                                                           b.col, b.step, params.problem.cols * kSpread - col, k_left);
        }
      }
      cute::cp_async_fence();
    };

    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < Stages - 1; ++step) fetch(step, step);
    typename Tree::Product product;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0, index = 0; step < steps; ++step, index = index == Stages - 1 ? 0 : index + 1) {
      cute::cp_async_wait<Stages - 2>();
      __syncthreads();
      fetch(step + Stages - 1, index ? index - 1 : Stages - 1);
      multiply<kDepth, kOperands, B>(product.registers, A{stage(index)}, stage(index) + A::kBytes, 16 * tile.warp);
    }
    visit_tile(tree, tile, product);
  }

  template <int Depth, int Operands, class B, class A, class T, int Blocks, int Registers>
  static CUTLASS_DEVICE void multiply(T (&acc)[Blocks][Registers], A a, char* b, int row) {
    constexpr int kCols = 2 * Registers / Operands;
    auto operand = [&](int col) { return B{b + col / kCols * B::kBytes}; };
    if constexpr (same<Multiplier, FloatUnits>) {
      int lane = threadIdx.x % 32;
#pragma unroll 2
      for (int k = 0; k < Depth; k += 4) {
        Vector<float, 4> left[2 * Blocks];
        CUTLASS_PRAGMA_UNROLL
        for (int r = 0; r < 2 * Blocks; ++r) left[r] = a.template block<1>(row + r / 2 * 64 + r % 2 * 8 + lane / 4, k)[0];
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
          left[block] = Multiplier::template prepare<typename A::Element>(a.fragment(row + 64 * block, k));
        CUTLASS_PRAGMA_UNROLL
        for (int col = 0; col < 2 * Registers; col += 16) {
          auto right = Multiplier::template prepare<typename B::Element>(operand(col).fragment(col % kCols, k));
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
