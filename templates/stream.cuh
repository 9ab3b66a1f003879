// The kernel with no mainloop: later stages of an epilogue, split-K's sum, and copies.
#include "visit.cuh"

namespace evtc {

template <int Threads>
CUTLASS_DEVICE void sync_tile() { __syncthreads(); }

struct Stream {
  template <class Tree>
  static CUTLASS_DEVICE void run(Tree& tree, Tile<typename Tree::F>& tile, typename Tree::Params const&) {
    tile.move();
    begin_tile(tree, tile);
    visit_tile(tree, tile, NoProduct{});
  }
};

}  // namespace evtc
