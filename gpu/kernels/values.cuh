// The storage type `real`, and a few floats in registers with elementwise arithmetic.
//
// Every kernel computes in float32. With FAST, storage and the tensor cores' operands are bfloat16.
//
// Unless a kernel's contract says otherwise, it overwrites its outputs, takes no dynamic shared
// memory, and may move 16 bytes at a time, so its tensors of `real` must be aligned to that.
#pragma once
#include "ptx.cuh"

#ifndef HEAD_SIZE
#define HEAD_SIZE 64
#endif
constexpr int N = HEAD_SIZE;

struct bf16 {
  unsigned short bits;
};

// Two consecutive elements, the unit of packing.
template <typename Element>
struct Pair;

template <>
struct alignas(8) Pair<float> {
  float first, second;
  static DEVICE Pair of(float x, float y) { return {x, y}; }
  DEVICE float x() const { return first; }
  DEVICE float y() const { return second; }
};

template <>
struct Pair<bf16> {
  u32 bits;
  static DEVICE Pair of(float x, float y) { return {pack_bf16(x, y)}; }
  DEVICE float x() const { return low_bf16(bits); }
  DEVICE float y() const { return high_bf16(bits); }
};

#if FAST
using real = bf16;
#else
using real = float;
#endif

DEVICE float get(const float* from) { return *from; }
DEVICE float get(const bf16* from) { return low_bf16(from->bits); }
DEVICE void put(float* to, float x) { *to = x; }
DEVICE void put(bf16* to, float x) { to->bits = pack_bf16(x, 0); }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

template <int n>
struct Values {
  static constexpr int SIZE = n;
  float v[n];

  DEVICE float& operator[](int i) { return v[i]; }
  DEVICE float operator[](int i) const { return v[i]; }

  // {f(0), f(1), ...}
  template <typename F>
  static DEVICE Values each(F f) {
    Values result;
#pragma unroll
    for (int i = 0; i < n; ++i) result[i] = f(i);
    return result;
  }
};

#define ELEMENTWISE_OPERATOR(op)                                      \
  template <int n>                                                    \
  DEVICE Values<n> operator op(Values<n> a, Values<n> b) {            \
    return Values<n>::each([&](int i) { return a[i] op b[i]; });      \
  }                                                                   \
  template <int n>                                                    \
  DEVICE Values<n> operator op(Values<n> a, float b) {                \
    return Values<n>::each([&](int i) { return a[i] op b; });         \
  }                                                                   \
  template <int n>                                                    \
  DEVICE Values<n> operator op(float a, Values<n> b) {                \
    return Values<n>::each([&](int i) { return a op b[i]; });         \
  }                                                                   \
  template <int n, typename Other>                                    \
  DEVICE void operator op##=(Values<n>& a, Other b) { a = a op b; }

ELEMENTWISE_OPERATOR(+)
ELEMENTWISE_OPERATOR(-)
ELEMENTWISE_OPERATOR(*)

template <int n, typename F>
DEVICE Values<n> map(Values<n> x, F f) {
  return Values<n>::each([&](int i) { return f(x[i]); });
}

template <int n>
DEVICE Values<n> operator-(Values<n> x) {
  return map(x, [](float e) { return -e; });
}

template <int n>
DEVICE Values<n> exp(Values<n> x) {
  return map(x, [](float e) { return __expf(e); });
}

template <int n>
DEVICE Values<n> sigmoid(Values<n> x) {
  return map(x, [](float e) { return __fdividef(1, 1 + __expf(-e)); });
}

template <int n>
DEVICE float sum(Values<n> x) {
  float total = x[0];
#pragma unroll
  for (int i = 1; i < n; ++i) total += x[i];
  return total;
}

// n consecutive elements for a vectorised access. Their address must be aligned like this type.
template <typename Element, int n>
struct alignas(n * sizeof(Element) < 16 ? n * sizeof(Element) : 16) Packed {
  static_assert(n % 2 == 0);
  Pair<Element> pairs[n / 2];
};

// The two halves of `load`. A thread stalls only when it unpacks, so it can fetch ahead.
template <int n, typename Element>
DEVICE Packed<Element, n> fetch(const Element* from) {
  return *reinterpret_cast<const Packed<Element, n>*>(from);
}

template <int n, typename Element>
DEVICE Values<n> unpack(Packed<Element, n> packed) {
  return Values<n>::each([&](int i) {
    return i % 2 ? packed.pairs[i / 2].y() : packed.pairs[i / 2].x();
  });
}

template <int n, typename Element>
DEVICE Values<n> load(const Element* from) {
  if constexpr (n == 1) {
    return {get(from)};
  } else {
    return unpack(fetch<n>(from));
  }
}

template <int n, typename Element>
DEVICE void store(Element* to, Values<n> x) {
  if constexpr (n == 1) {
    put(to, x[0]);
  } else {
    Packed<Element, n> packed;
#pragma unroll
    for (int i = 0; i < n; i += 2) packed.pairs[i / 2] = Pair<Element>::of(x[i], x[i + 1]);
    *reinterpret_cast<Packed<Element, n>*>(to) = packed;
  }
}
