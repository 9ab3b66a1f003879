// Small tools for a warp and its registers.
#pragma once
#include "elements.cuh"

namespace evtc {

// `array[index]` for an array in registers. With a constant index both cost nothing.
template <class T, int N>
CUTLASS_DEVICE T pick(T const (&array)[N], int index) {
  T value = array[0];
  CUTLASS_PRAGMA_UNROLL
  for (int i = 1; i < N; ++i) {
    T other = array[i];
    value = index == i ? other : value;
  }
  return value;
}
template <class T, int N>
CUTLASS_DEVICE void put(T (&array)[N], int index, T value) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < N; ++i) {
    T old = array[i];
    array[i] = index == i ? value : old;
  }
}

// Hides where a pointer or an index came from, or the compiler would multiply out each one near it afresh.
template <class T>
CUTLASS_DEVICE T opaque(T value) {
  asm("" : "+l"(value));
  return value;
}

// The same for shared memory, whose addresses have 32 bits.
CUTLASS_DEVICE char* opaque_shared(void const* at) {
  uint32_t address = __cvta_generic_to_shared(at);
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// The value that lane `source` holds.
template <class T>
CUTLASS_DEVICE T shuffle(T value, int source) {
  if constexpr (sizeof(T) < 4) {
    return bit_cast<T>(Bits<T>(shuffle(uint32_t(bit_cast<Bits<T>>(value)), source)));
  } else {
    struct Words { uint32_t at[sizeof(T) / 4]; } words = bit_cast<Words>(value);
    CUTLASS_PRAGMA_UNROLL
    for (uint32_t& word : words.at) word = __shfl_sync(0xffffffff, word, source);
    return bit_cast<T>(words);
  }
}

// Through a shuffle, or in a cluster each use would read a slow special register to find the address again.
CUTLASS_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<char*>(__cvta_shared_to_generic(shuffle(uint32_t(__cvta_generic_to_shared(memory)), 0)));
}

CUTLASS_DEVICE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }

}  // namespace evtc
