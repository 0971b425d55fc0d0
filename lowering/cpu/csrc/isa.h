// Everything that depends on the instruction set: a vector's width, the tile sizes, and a few primitives.
// The rest of the kernels is written once, in the vector extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
// GCC 12 warns of the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernels need AVX2, AVX-512 or NEON."
#endif

#define EP_INLINE inline __attribute__((always_inline))
#define EP_UNROLL _Pragma("GCC unroll 32")

namespace ep_ops {

// A tile is what the registers accumulate. A block is what one task multiplies: its packed rows stay in the
// second-level cache, and the taller it is, the less often a weight is packed.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4, kDotRows = 6, kPackedRows = 4;
constexpr int kBlockRows = 264, kBlockColumns = 512, kBlockDepth = 256;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2, kDotRows = 3, kPackedRows = 2;
constexpr int kBlockRows = 288, kBlockColumns = 512, kBlockDepth = 256;
#else
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4, kDotRows = 6, kPackedRows = 4;
constexpr int kBlockRows = 192, kBlockColumns = 256, kBlockDepth = 256;
#endif

constexpr int kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class To, class From>
EP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Loads and stores at any alignment.
template <class T = Vec>
EP_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
EP_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// 0, 1, 2, ...
EP_INLINE Bits lanes() {
  Bits lane{};
  EP_UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane;
}

// Up to a vector of bytes, and zeros after `count`.
EP_INLINE Vec load_bytes(const char* source, int64_t count) {
  if (count >= int64_t{sizeof(Vec)}) return load(source);
#if defined(__AVX512F__)
  return bit_cast<Vec>(_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, source));
#else
  Vec bytes{};
  std::memcpy(&bytes, source, count);
  return bytes;
#endif
}

// Into the second-level cache. A prefetch never faults, so the address may lie outside every tensor.
EP_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(bit_cast<const void*>(address), 0, 2); }
// Into the first-level cache.
EP_INLINE void prefetch_near(uintptr_t address) { __builtin_prefetch(bit_cast<const void*>(address), 0, 3); }

// What the codes of a packed weight stand for. weights.py makes it.
struct Levels {
  float values[256];
  // Of the first 16, once for each half of a vector:
  uint8_t planes[4][32];  // each byte of the value
  int8_t doubled[32];     // twice the value, as an integer
};

#if defined(__AVX512F__)

EP_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
EP_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
EP_INLINE Vec sqrt(Vec v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
EP_INLINE float sum(Vec v) { return _mm512_reduce_add_ps(v); }
EP_INLINE Bits extend(Halves v) { return bit_cast<Bits>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(v))); }
EP_INLINE Halves truncate(Bits v) { return bit_cast<Halves>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(v))); }
EP_INLINE Vec from_f16(Halves v) { return _mm512_cvtph_ps(bit_cast<__m256i>(v)); }
EP_INLINE Halves to_f16(Vec v) { return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT)); }

// kLanes bytes, each as a word.
EP_INLINE Bits extend_bytes(const void* source) { return bit_cast<Bits>(_mm512_cvtepu8_epi32(load<__m128i>(source))); }

// The lanes of `v` that `index` names.
EP_INLINE Vec permute(Vec v, Bits index) { return _mm512_permutexvar_ps(bit_cast<__m512i>(index), v); }

// 16 levels, of which `at` picks one by nibble `index` of each word.
class Table {
 public:
  explicit Table(const Levels& levels) : values_(load(levels.values)) {}
  EP_INLINE Vec at(Bits words, int index) const { return permute(values_, words >> 4 * index); }

 private:
  Vec values_;
};

// The low halves of the words, then their high halves.
EP_INLINE Bits unzip_halves(Bits v) {
  const Bits index = lanes() % 8 * 0x40004U + 0x20000U + lanes() / 8 * 0x10001U;
  return bit_cast<Bits>(_mm512_permutexvar_epi16(bit_cast<__m512i>(index), bit_cast<__m512i>(v)));
}

// As permute, of bytes, within each 16. An index of 0x80 gives zero.
EP_INLINE Bits shuffle_bytes(Bits v, Bits index) {
  return bit_cast<Bits>(_mm512_shuffle_epi8(bit_cast<__m512i>(v), bit_cast<__m512i>(index)));
}

// a0 b0 a1 b1 ..., over two vectors.
EP_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  const Ints first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = _mm512_permutex2var_ps(a, bit_cast<__m512i>(first), b);
  high = _mm512_permutex2var_ps(a, bit_cast<__m512i>(first + 8), b);
}

EP_INLINE void unzip(Vec low, Vec high, Vec& a, Vec& b) {
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  a = _mm512_permutex2var_ps(low, bit_cast<__m512i>(even), high);
  b = _mm512_permutex2var_ps(low, bit_cast<__m512i>(even + 1), high);
}

#elif defined(__AVX2__)

EP_INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
EP_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
EP_INLINE Vec sqrt(Vec v) { return _mm256_sqrt_ps(v); }
EP_INLINE Bits extend(Halves v) { return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(v))); }
EP_INLINE Vec from_f16(Halves v) { return _mm256_cvtph_ps(bit_cast<__m128i>(v)); }
EP_INLINE Halves to_f16(Vec v) { return bit_cast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

EP_INLINE Vec permute(Vec v, Bits index) { return _mm256_permutevar8x32_ps(v, bit_cast<__m256i>(index)); }

EP_INLINE Bits extend_bytes(const void* source) {
  return bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
}

EP_INLINE Bits shuffle_bytes(Bits v, Bits index) {
  return bit_cast<Bits>(_mm256_shuffle_epi8(bit_cast<__m256i>(v), bit_cast<__m256i>(index)));
}

// Each byte of the levels has a table of its own. A word's nibbles share most of the steps, and none crosses the
// vector's halves, which is slow on AMD.
class Table {
 public:
  explicit Table(const Levels& levels) { std::memcpy(planes_, levels.planes, sizeof planes_); }

  EP_INLINE Vec at(Bits words, int index) const {
    const Bits codes = shuffle_bytes(words, lanes() % 4 * 0x01010101U + 0x0c080400U) >> index % 2 * 4 & 0x0f0f0f0fU;
    __m256i halves[2];
    EP_UNROLL for (int i = 0; i < 2; ++i) {
      const auto low = bit_cast<__m256i>(shuffle_bytes(planes_[i][0], codes));
      const auto high = bit_cast<__m256i>(shuffle_bytes(planes_[i][1], codes));
      halves[i] = index < 4 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
    }
    return bit_cast<Vec>(index % 4 < 2 ? _mm256_unpacklo_epi16(halves[0], halves[1])
                                       : _mm256_unpackhi_epi16(halves[0], halves[1]));
  }

 private:
  Bits planes_[2][2];
};

EP_INLINE Bits unzip_halves(Bits v) {
  const Bits index = lanes() % 2 * 0x08080808U + 0x05040100U + lanes() / 2 % 2 * 0x02020202U;
  return bit_cast<Bits>(_mm256_permute4x64_epi64(bit_cast<__m256i>(shuffle_bytes(v, index)), 0xd8));
}

EP_INLINE float sum(Vec v) {
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

EP_INLINE Halves truncate(Bits v) {
  const auto words = bit_cast<__m256i>(v);
  return bit_cast<Halves>(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

EP_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  const Vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(first, second, 0x20);
  high = _mm256_permute2f128_ps(first, second, 0x31);
}

EP_INLINE void unzip(Vec low, Vec high, Vec& a, Vec& b) {
  const Vec first = _mm256_permute2f128_ps(low, high, 0x20), second = _mm256_permute2f128_ps(low, high, 0x31);
  a = _mm256_shuffle_ps(first, second, 0x88);
  b = _mm256_shuffle_ps(first, second, 0xdd);
}

#else

EP_INLINE Vec splat(float value) { return vdupq_n_f32(value); }
EP_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
EP_INLINE Vec sqrt(Vec v) { return vsqrtq_f32(v); }
EP_INLINE float sum(Vec v) { return vaddvq_f32(v); }
EP_INLINE Bits extend(Halves v) { return bit_cast<Bits>(vmovl_u16(bit_cast<uint16x4_t>(v))); }
EP_INLINE Halves truncate(Bits v) { return bit_cast<Halves>(vmovn_u32(bit_cast<uint32x4_t>(v))); }
EP_INLINE Vec from_f16(Halves v) { return vcvt_f32_f16(bit_cast<float16x4_t>(v)); }
EP_INLINE Halves to_f16(Vec v) { return bit_cast<Halves>(vcvt_f16_f32(v)); }

EP_INLINE Bits shuffle_bytes(Bits v, Bits index) {
  return bit_cast<Bits>(vqtbl1q_u8(bit_cast<uint8x16_t>(v), bit_cast<uint8x16_t>(index)));
}

EP_INLINE Bits unzip_halves(Bits v) {
  return shuffle_bytes(v, Bits{0x05040100U, 0x0d0c0908U, 0x07060302U, 0x0f0e0b0aU});
}

EP_INLINE Bits extend_bytes(const void* source) {
  return shuffle_bytes(Bits{} + load<uint32_t>(source), lanes() | 0x80808000U);
}

EP_INLINE Vec permute(Vec v, Bits index) {
  return bit_cast<Vec>(shuffle_bytes(bit_cast<Bits>(v), index * 0x04040404U + 0x03020100U));
}

class Table {
 public:
  explicit Table(const Levels& levels) : values_(load<uint8x16x4_t>(levels.values)) {}

  EP_INLINE Vec at(Bits words, int index) const {
    const Bits bytes = (words >> 4 * index & 15U) * 0x04040404U + 0x03020100U;
    return bit_cast<Vec>(vqtbl4q_u8(values_, bit_cast<uint8x16_t>(bytes)));
  }

 private:
  uint8x16x4_t values_;
};

EP_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  low = vzip1q_f32(a, b);
  high = vzip2q_f32(a, b);
}

EP_INLINE void unzip(Vec low, Vec high, Vec& a, Vec& b) {
  a = vuzp1q_f32(low, high);
  b = vuzp2q_f32(low, high);
}

#endif

// Transposes a square of 32-bit words.
EP_INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 shuffles within 128-bit halves, so it takes half as many steps this way as by zipping.
  Vec turned[kLanes];
  EP_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec a = _mm256_unpacklo_ps(rows[i], rows[i + 1]), b = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec c = _mm256_unpackhi_ps(rows[i], rows[i + 1]), d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    turned[i] = _mm256_shuffle_ps(a, b, 0x44);
    turned[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
    turned[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
    turned[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
  }
  EP_UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(turned[i], turned[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(turned[i], turned[i + 4], 0x31);
  }
#else
  EP_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec zipped[kLanes];
    EP_UNROLL for (int i = 0; i < kLanes; i += 2) zip(rows[i / 2], rows[(i + kLanes) / 2], zipped[i], zipped[i + 1]);
    EP_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
#endif
}

// A pair is two bf16 values in one word, the earlier one in its low half.
EP_INLINE Vec earlier_of(Vec pairs) { return bit_cast<Vec>(bit_cast<Bits>(pairs) << 16); }
EP_INLINE Vec later_of(Vec pairs) { return bit_cast<Vec>(bit_cast<Bits>(pairs) & 0xffff0000U); }

#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
EP_INLINE Vec fma_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}
#else
// What that instruction computes. EP_OPS_EMULATE_PAIRS lets any processor test the code around it.
#if defined(EP_OPS_EMULATE_PAIRS)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
EP_INLINE Vec fma_pairs(Vec a, Vec b, Vec c) {
  return fma(earlier_of(a), earlier_of(b), fma(later_of(a), later_of(b), c));
}
#endif

}  // namespace ep_ops
