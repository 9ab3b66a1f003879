// Walks a generated visitor tree over a tile. A tree has:
//   F, Params       its Frame, and its record of parameters
//   kPasses         one pass over the tile for each level of row reduction, and a last one that writes
//   kRowsOnly       whether that last pass writes only each row's first value
//   kUnroll         how many fragments one turn of the loop visits: the code has to fit the instruction cache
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
  CUTLASS_DEVICE int parts(int) const { return 0; }
  template <int Count>
  CUTLASS_DEVICE void bring_forward(NoProduct const&, int) {}
};

// How CUTLASS's MMA atoms take an accumulator's register.
template <class T>
using MmaRegister = Choose<same<T, float>, float, uint32_t>;

// An MMA's results. Register 4j + 2h + e of a block is at row h and column 8j + 2 * (lane % 4) + e. The parts lie side
// by side, or, if `Interleaved`, in alternate columns.
template <class T, class F, int Parts, bool Interleaved>
struct Accumulator {
  static constexpr int kRegisters = Parts * F::kChunks * 16;
  T registers[F::kBlocks][kRegisters] = {};  // for the mainloops that only add, and a block that is skipped

  CUTLASS_DEVICE Vector<Fragment<T>, Parts> parts(int fragment) const {
    Vector<Fragment<T>, Parts> parts;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Parts * 16; ++i) parts[i / 16][i % 16] = registers[fragment % F::kBlocks][place(fragment, i)];
    if constexpr (Interleaved) return separate(parts);
    else return parts;
  }

  // Registers have no run-time index, so a loop moves each turn's `Count` fragments to where the first ones were.
  template <int Count>
  CUTLASS_DEVICE void bring_forward(Accumulator const& all, int turn) {
    unsigned one_hot = 1u << turn;
    asm("" : "+r"(one_hot));  // from `turn == other` the compiler would make an array in local memory
    CUTLASS_PRAGMA_UNROLL
    for (int other = 1; other < F::kChunks * F::kBlocks / Count; ++other) {
      if (!(one_hot >> other & 1)) continue;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Count * Parts * 16; ++j) {
        int to = j / (Parts * 16), from = other * Count + to, i = j % (Parts * 16);
        registers[to % F::kBlocks][place(to, i)] = pinned(all.registers[from % F::kBlocks][place(from, i)]);
      }
    }
  }

  // Of value i % 16 of part i / 16.
  static CUTLASS_DEVICE int place(int fragment, int i) {
    int chunk = fragment / F::kBlocks, part = i / 16;
    return 16 * (Interleaved ? 2 * chunk + part : part * F::kChunks + chunk) + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2;
  }

 private:
  // Keeps a move under its branch, where it would otherwise become a select on every turn.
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

template <int P = 0, class Tree, class Product>
CUTLASS_DEVICE void visit_tile(Tree& tree, Tile<typename Tree::F>& tile, Product const& product) {
  using F = typename Tree::F;
  constexpr bool kLast = P == Tree::kPasses - 1, kOneChunk = kLast && Tree::kRowsOnly;
  constexpr int kBlocks = F::kBlocks, kUnroll = kOneChunk && Tree::kUnroll > kBlocks ? kBlocks : Tree::kUnroll;
  constexpr bool kLoops = kUnroll != (kOneChunk ? 1 : F::kChunks) * kBlocks;
  tree.each(Pass<P>{}, [&](auto& node) { node.begin_pass(tile); });
  Product front = product;
  // Loads that run ahead of an MMA tile's loop rely on its visiting every fragment.
  int count = (kOneChunk ? 1 : same<Product, NoProduct> ? tile.chunks() : F::kChunks) * kBlocks;
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned turn = 0;;) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      Spot at = {int(turn * (kUnroll / kBlocks) + i / kBlocks), i % kBlocks};
      if constexpr (kUnroll < kBlocks) at = {int(turn / kBlocks), int(turn % kBlocks)};
      tree.visit(Pass<P>{}, tile, at, front.parts(i));
    }
    if (!kLoops || int(++turn * kUnroll) >= count) break;
    front.template bring_forward<kUnroll>(product, turn);
  }
  tree.each(Pass<P>{}, [&](auto& node) { node.end_pass(tile); });
  if constexpr (!kLast) visit_tile<P + 1>(tree, tile, product);
}

// The segments that a tree runs: one, or a list of any length further on in the kernel's record.
template <class T>
struct One {
  using Tree = T;
  static constexpr bool kSingle = true;
  typename T::Params params;

  static CUTLASS_DEVICE int size() { return 1; }
  CUTLASS_DEVICE auto const& operator[](int) const { return params; }
};
template <class T>
struct Many {
  using Tree = T;
  static constexpr bool kSingle = false;
  int distance, length;

  CUTLASS_DEVICE int size() const { return length; }
  CUTLASS_DEVICE auto const& operator[](int i) const {
    return reinterpret_cast<typename T::Params const*>(reinterpret_cast<char const*>(this) + distance)[i];
  }
};

// For kernels whose threads all work alike. Tiles are numbered on from one segment into the next, and a thread block
// takes the one of its own number; if `Persistent`, then also every `gridDim`th after it.
template <class Kernel, bool Persistent, class Segments>
CUTLASS_DEVICE bool take_tiles(Segments const& segments, unsigned& index) {
  using Tree = typename Segments::Tree;
  for (int i = 0; i < segments.size(); ++i) {
    Tile<typename Tree::F> tile{segments[i].problem, shared_memory(), warp_index()};
    for (; tile.find(index); index += gridDim.x) {
      Tree tree{segments[i]};
      Kernel::run(tree, tile, segments[i]);
      if (!Persistent) return true;
      __syncthreads();
    }
    index -= tile.count();
  }
  return false;
}

template <class Kernel, bool Persistent, class... Segments>
CUTLASS_DEVICE void run_tiles(Segments const&... segments) {
  follow_previous_kernel();
  unsigned index = blockIdx.x;
  (take_tiles<Kernel, Persistent>(segments, index) || ...);
}

}  // namespace evtc
