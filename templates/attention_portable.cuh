// Attention's engine for any GPU from Ampere on: four warps of 16 rows on `mma.sync`. Each streamed operand has one
// slot, which `cp.async` refills while the other is in use.
#include "attention.cuh"
#include "portable.cuh"

namespace evtc {

// Shared memory holds the resident tiles, then the streamed ones.
template <class Tree>
struct PortableEngine {
  using F = typename Tree::F;
  using Shape = typename Tree::Shape;
  using Element = typename Shape::Element;
  using Multiplier = TensorCores<typename Tree::Atom>;
  template <class T> using Store = DirectStore<F, T, 2>;
  template <int I, int Rows>
  using Lying = OperandTile<Element, true, Lines::kWhole, Rows, Shape::template kWidth<I>, 128>;
  template <int I> using Resident = Lying<I, F::kRows>;
  template <int I> using Streamed = Lying<I, F::kCols>;
  // The same memory, with its rows as K.
  template <int I> using Turned = OperandTile<Element, false, Lines::kWhole, Shape::template kWidth<I>, F::kCols, 128>;
  static constexpr int kResidentBytes = Resident<0>::kBytes + (Shape::kParts - 1) * Resident<1>::kBytes;

  typename Tree::Params const& params;
  Tile<F> const& tile;
  Course<Tree> course;
  int fetched[2], newest;  // how many steps of each operand have been asked for, and which operand was last
  struct OneTile {
    unsigned index = blockIdx.x;
    template <bool> CUTLASS_DEVICE void advance(bool) { index = ~0u; }
  };
  OneTile tiles = {};

  template <int I>
  CUTLASS_DEVICE char* resident() const { return tile.shared + I * Resident<0>::kBytes; }
  template <int I>
  CUTLASS_DEVICE char* streamed() const { return tile.shared + kResidentBytes + I * Streamed<0>::kBytes; }

  template <int I, class To>
  CUTLASS_DEVICE void fill(To to, typename F::Access const& from, Tile<F> const& place, int row, int rows) const {
    typename To::Cursor cursor;
    cursor.start(place.template matrix<Element>(from) + row * from.row, from.row, 1, rows - row);
    to.template fill<1>(0, cursor, params.widths[I]);
  }
  template <int I>
  CUTLASS_DEVICE void fetch_resident() const {
    auto place = at_head(tile, course.head, params.groups[I]);
    fill<I>(Resident<I>{resident<I>()}, params.resident[I], place, tile.row, tile.rows());
  }
  template <int I>
  CUTLASS_DEVICE void fetch() {
    int head = fetched[I] / course.steps, col = course.col(fetched[I] % course.steps);
    auto place = at_head(tile, course.head + head, params.groups[2 + I]);
    if (head < course.heads) fill<I>(Streamed<I>{streamed<I>()}, params.streamed[I], place, col, tile.cols());
    cute::cp_async_fence();
    ++fetched[I], newest = I;
  }

  // The last tile's final `release` has already waited for every warp.
  CUTLASS_DEVICE void begin(Tile<F> const&, Course<Tree> next) {
    course = next, fetched[0] = fetched[1] = 0;
    fetch_resident<0>();
    if constexpr (Shape::kParts > 1) fetch_resident<1>();
    fetch<0>(), fetch<1>();
  }
  template <int I>
  CUTLASS_DEVICE void wait() const {
    if (newest == I) cute::cp_async_wait<0>();
    else cute::cp_async_wait<1>();
    __syncthreads();
  }
  template <int I>
  CUTLASS_DEVICE void release() {
    __syncthreads();
    fetch<I>();
  }

  template <int I>
  CUTLASS_DEVICE void multiply(float* product) const {
    CUTLASS_PRAGMA_UNROLL
    for (int k = 0; k < Shape::template kWidth<I>; k += 16) {
      Words left = Resident<I>{resident<I>()}.template fragment<true>(16 * tile.warp, 0, k);
      times<F::kCols>(product, left, Streamed<I>{streamed<I>()}, k);
    }
  }
  template <int I, int N, int Count>
  CUTLASS_DEVICE void accumulate(float (&sum)[N], uint32_t const (&weights)[Count]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Count; i += 4)
      times<2 * N>(sum, {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]}, Turned<I>{streamed<I>()}, 4 * i);
  }
  template <int Cols, class Right>
  static CUTLASS_DEVICE void times(float* result, Words const& left, Right right, int k) {
    CUTLASS_PRAGMA_UNROLL
    for (int col = 0; col < Cols; col += 16) {
      Words words = right.template fragment<false>(0, col, k);
      Multiplier::multiply(result + col / 2, left, words, 0);
      Multiplier::multiply(result + col / 2 + 4, left, words, 1);
    }
  }

  template <class Batch, class... Sums>
  static CUTLASS_DEVICE void issue(Batch batch, Sums&...) { batch(); }
  template <int Pending, class... Results>
  static CUTLASS_DEVICE void settle(Results&...) {}
  static CUTLASS_DEVICE void finish_first(float*) {}
  static CUTLASS_DEVICE void release_resident() {}
  static CUTLASS_DEVICE void take_turn() {}
  static CUTLASS_DEVICE void pass_turn() {}
};

template <class Tree>
CUTLASS_DEVICE void run_sweep(typename Tree::Params const& params) {
  follow_previous_kernel();
  Tile<typename Tree::F> tile{params.problem, shared_memory(), warp_index()};
  PortableEngine<Tree> engine{params, tile};
  sweep<Tree>(engine, params, tile);
}

}  // namespace evtc
