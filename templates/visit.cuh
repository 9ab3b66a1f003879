// Walks a generated visitor tree over a tile. A tree has:
//   F, Params       its Frame, and its record of parameters
//   kPasses         one pass over the tile for each level of row reduction, and a last one that writes
//   kRowsOnly       whether that last pass writes only each row's first value
//   kRolled         whether fragments are visited in a loop, which keeps a heavy epilogue's code small
//   each(pass, f)   calls f on the nodes that act in a pass; each(f), on all
//   visit(pass, tile, at, parts)
#pragma once
#include "direct.cuh"
#include "indices.cuh"
#include "math.cuh"
#include "reduce.cuh"

namespace evtc {

template <int I>
struct Pass {};

// The accumulator of a kernel that has none.
struct NoProduct {
  template <bool Rolled>
  CUTLASS_DEVICE int parts(Spot) const { return 0; }
};

// An MMA's results. Register 4j + 2h + e of a block is at row h and column 8j + 2 * (lane % 4) + e. The parts lie side
// by side, or, if `Interleaved`, in alternate columns.
template <class T, class F, int Parts, bool Interleaved>
struct Accumulator {
  static constexpr int kRegisters = Parts * F::kChunks * 16;
  T registers[F::kBlocks][kRegisters] = {};  // left undefined, ptxas spills them

  static CUTLASS_DEVICE int place(int chunk, int part, int i) {
    return 16 * (Interleaved ? 2 * chunk + part : part * F::kChunks + chunk) + i % 8 / 2 * 4 + i / 8 * 2 + i % 2;
  }

  template <bool Rolled>
  CUTLASS_DEVICE Vector<Fragment<T>, Parts> parts(Spot at) const {
    Vector<Fragment<T>, Parts> parts;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Parts * 16; ++i)
      parts[i / 16][i % 16] = registers[Rolled ? 0 : at.block][place(Rolled ? 0 : at.chunk, i / 16, i % 16)];
    if constexpr (Rolled) {
      CUTLASS_PRAGMA_UNROLL
      for (int other = 1; other < F::kChunks * F::kBlocks; ++other) {
        if (at.chunk * F::kBlocks + at.block != other) continue;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < Parts * 16; ++i)
          parts[i / 16][i % 16] = pinned(registers[other % F::kBlocks][place(other / F::kBlocks, i / 16, i % 16)]);
      }
    }
    if constexpr (Interleaved) return separate(parts);
    else return parts;
  }

 private:
  // Keeps the compiler from turning the branches above into an array in local memory.
  static CUTLASS_DEVICE T pinned(T value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    asm volatile("" : "+r"(bits));
    return bit_cast<T>(bits);
  }

  // From 64 columns to their 32 even and 32 odd ones. Of 16 neighbours, lane q holds the pairs q and 4 + q, and
  // needs the pairs 2q and 2q + 1.
  static CUTLASS_DEVICE Vector<Fragment<T>, Parts> separate(Vector<Fragment<T>, Parts> const& mixed) {
    int lane = threadIdx.x % 32, source = lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2;
    bool odd = lane % 2, upper = lane % 4 / 2;
    Vector<Fragment<T>, Parts> parts;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) {
      int part = i % 2, h = i / 8, group = i % 8 / 2, from = 8 * h + group % 2 * 4 + part;
      T low = mixed[group / 2][from], high = mixed[group / 2][from + 2];
      T first = shuffle(odd ? high : low, source), second = shuffle(odd ? low : high, source ^ 1);
      parts[part][8 * h + 2 * group] = upper ? second : first;
      parts[part][8 * h + 2 * group + 1] = upper ? first : second;
    }
    return parts;
  }
};

template <class Tree>
CUTLASS_DEVICE void begin_tile(Tree& tree, Tile<typename Tree::F> const& tile) {
  tree.each([&](auto& node) { node.begin_tile(tile); });
}

template <int P, class Tree, class Product>
CUTLASS_DEVICE void visit_fragment(Tree& tree, Tile<typename Tree::F>& tile, Product const& product, int index) {
  constexpr unsigned kBlocks = Tree::F::kBlocks;
  Spot at = {int(index / kBlocks), int(index % kBlocks)};
  tree.visit(Pass<P>{}, tile, at, product.template parts<Tree::kRolled>(at));
  if (at.block == kBlocks - 1) tree.each(Pass<P>{}, [&](auto& node) { node.end_chunk(tile, at.chunk); });
}

template <int P = 0, class Tree, class Product>
CUTLASS_DEVICE void visit_tile(Tree& tree, Tile<typename Tree::F>& tile, Product const& product) {
  using F = typename Tree::F;
  constexpr bool kLast = P == Tree::kPasses - 1, kOneChunk = kLast && Tree::kRowsOnly;
  tree.each(Pass<P>{}, [&](auto& node) { node.begin_pass(tile); });
  if constexpr (Tree::kRolled) {
    int count = (kOneChunk ? 1 : tile.chunks()) * F::kBlocks;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int index = 0; index < count; ++index) visit_fragment<P>(tree, tile, product, index);
  } else {
    CUTLASS_PRAGMA_UNROLL
    for (int index = 0; index < (kOneChunk ? 1 : F::kChunks) * F::kBlocks; ++index)
      visit_fragment<P>(tree, tile, product, index);
  }
  tree.each(Pass<P>{}, [&](auto& node) { node.end_pass(tile); });
  if constexpr (!kLast) visit_tile<P + 1>(tree, tile, product);
}

// Runs `Body` on the tile of this thread block, in a grid that has one block for each tile of each segment.
template <class Body, class Tree, class... Rest>
CUTLASS_DEVICE void run_one_tile(unsigned index, typename Tree::Params const& params,
                                 typename Rest::Params const&... rest) {
  if constexpr (sizeof...(Rest) > 0) {
    if (index >= params.problem.tiles) return run_one_tile<Body, Rest...>(index - params.problem.tiles, rest...);
  }
  Tile<typename Tree::F> tile{params.problem, warp_index()};
  tile.move_to(index);
  follow_previous_kernel();
  Tree tree{params};
  begin_tile(tree, tile);
  Body::run(tree, tile, params);
}

}  // namespace evtc
