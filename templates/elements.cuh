// The types that memory holds, and their conversions to and from the types that values are computed in.
#pragma once
#include <cutlass/arch/memory.h>
#include <cutlass/numeric_conversion.h>

namespace evtc {

using f16 = cutlass::half_t;
using bf16 = cutlass::bfloat16_t;
using e4m3 = cutlass::float_e4m3_t;
using e5m2 = cutlass::float_e5m2_t;
// A power of two: float's exponent alone. The hardware rounds to it only up or down, and PyTorch to the nearest.
struct e8m0 { uint8_t exponent; };

template <class A, class B>
constexpr bool same = cutlass::platform::is_same<A, B>::value;
template <bool If, class Then, class Else>
using Choose = typename cutlass::platform::conditional<If, Then, Else>::type;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T values[N];
  CUTLASS_DEVICE T& operator[](int i) { return values[i]; }
  CUTLASS_DEVICE T const& operator[](int i) const { return values[i]; }
};

// Two neighbours in memory that belong to the same point, such as the even and odd columns of a rotary embedding.
// As an element type it lets two accesses of stride 2 move as one of stride 1.
template <class T>
using Pair = Vector<T, 2>;

template <class T>
constexpr bool narrow_float = same<T, f16> || same<T, bf16> || same<T, e4m3> || same<T, e5m2> || same<T, e8m0>;

template <class T>
struct HeldType { using Type = Choose<narrow_float<T>, float, T>; };
template <class T>
struct HeldType<Pair<T>> { using Type = Pair<typename HeldType<T>::Type>; };
template <class T>
using Held = typename HeldType<T>::Type;

template <class To, class From>
CUTLASS_DEVICE To bit_cast(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Plain words of T's size: moved as these, T takes the widest loads and stores and stays packed in registers.
template <class T>
using Bits = Choose<sizeof(T) == 1, uint8_t, Choose<sizeof(T) == 2, uint16_t, Choose<sizeof(T) == 4, uint32_t,
             Choose<sizeof(T) == 8, uint2, Vector<uint4, (sizeof(T) + 15) / 16>>>>>;

template <class T>
CUTLASS_DEVICE T read(void const* from) { return bit_cast<T>(Bits<T>(*static_cast<Bits<T> const*>(from))); }
template <class T>
CUTLASS_DEVICE void write(void* to, T const& value) { *static_cast<Bits<T>*>(to) = bit_cast<Bits<T>>(value); }

// To global memory. Written as an assignment, some of a run of 16-byte stores come out as four of 4 bytes.
template <class T>
CUTLASS_DEVICE void write_if(bool wanted, void* to, T const& value) {
  if constexpr (sizeof(T) >= 8) cutlass::arch::global_store<Bits<T>, sizeof(T)>(bit_cast<Bits<T>>(value), to, wanted);
  else if (wanted) write(to, value);
}

// Between held types. Floats reach the short integers through a wider one, so they wrap as in PyTorch.
template <class To, class From>
CUTLASS_DEVICE To convert(From x) {
  if constexpr (same<From, float> && sizeof(To) < 4 && !same<To, bool>) return To(int(x));
  else return To(x);
}

// Without the hardware's conversion, CUTLASS's is a loop for each element, too slow even to compile.
constexpr bool kConvertsFp8 = __CUDA_ARCH__ >= 890;

// Two e4m3, each in the high byte of a half word. The exponent's bias differs by 8, and all ones is NaN.
CUTLASS_DEVICE uint32_t e4m3_as_f16(uint32_t bytes) {
  uint32_t size = (bytes & 0x7f007f00) >> 1, nan = (size + 0x00800080) & 0x40004000;
  return bit_cast<uint32_t>(__hmul2(bit_cast<__half2>((bytes & 0x80008000) | size | nan), __float2half2_rn(256.f)));
}

template <class T>
CUTLASS_DEVICE Held<T> widen(T x) {
  if constexpr (same<T, e5m2>) return float(f16::bitcast(uint16_t(x.storage << 8)));  // its bits are float16's first
  else if constexpr (same<T, e4m3> && !kConvertsFp8) return float(f16::bitcast(uint16_t(e4m3_as_f16(x.storage << 8))));
  else if constexpr (same<T, e8m0>) return __uint_as_float(x.exponent << 23 | (x.exponent % 255 == 0) << 22);
  else return Held<T>(x);
}
template <class T>
CUTLASS_DEVICE Pair<Held<T>> widen(Pair<T> x) {
  if constexpr (same<T, bf16>) {
    uint32_t bits = bit_cast<uint32_t>(x);
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  } else {
    return {widen(x[0]), widen(x[1])};
  }
}

// The sign is dropped. A tie goes up, but for that with 2^-127, the least. An overflow is 255, which is NaN.
CUTLASS_DEVICE e8m0 nearest_power(float x) {
  uint32_t size = __float_as_uint(x) & 0x7fffffff;
  return {uint8_t(size == 0x400000 ? 0 : min((size + 0x400000) >> 23, 255u))};
}

// Two at a time, as the hardware rounds them.
template <class T>
CUTLASS_DEVICE Pair<T> narrow(Held<T> a, Held<T> b) {
  if constexpr (same<T, Held<T>>) {
    return {a, b};
  } else if constexpr (same<T, e8m0>) {
    return {nearest_power(a), nearest_power(b)};
  } else if constexpr (narrow_float<T>) {
    cutlass::Array<float, 2> both;
    both[0] = a, both[1] = b;
    auto pair = bit_cast<Pair<T>>(cutlass::NumericArrayConverter<T, float, 2>{}(both));
    if constexpr (same<T, e5m2>) {  // the converter saturates, where PyTorch overflows to infinity
      if (fabsf(a) >= 61440.f) pair[0] = e5m2::bitcast(a < 0 ? 0xfc : 0x7c);
      if (fabsf(b) >= 61440.f) pair[1] = e5m2::bitcast(b < 0 ? 0xfc : 0x7c);
    }
    return pair;
  } else {
    using Half = typename cutlass::platform::remove_reference<decltype(T{}[0])>::type;
    return {narrow<Half>(a[0], a[1]), narrow<Half>(b[0], b[1])};
  }
}
template <class T>
CUTLASS_DEVICE T narrow(Held<T> x) { return narrow<T>(x, x)[0]; }

// A cast that the user wrote: the value is rounded to T, and held as before.
template <class T, class From>
CUTLASS_DEVICE Held<T> cast(From x) { return widen(narrow<T>(convert<Held<T>>(x))); }

}  // namespace evtc
