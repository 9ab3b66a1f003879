// The kernel with no mainloop: later stages of an epilogue, split-K's sum, and copies.
#include "visit.cuh"

namespace evtc {

template <int Threads>
CUTLASS_DEVICE void sync_tile() { __syncthreads(); }

struct Stream {
  template <class Tree>
  static CUTLASS_DEVICE void run(Tree& tree, Tile<typename Tree::F>& tile, typename Tree::Params const&) {
    visit_tile(tree, tile, NoProduct{});
  }
};

template <class Kernel, class... Trees>
CUTLASS_DEVICE void run(typename Trees::Params const&... params) {
  run_one_tile<Kernel, Trees...>(blockIdx.x, params...);
}

}  // namespace evtc
