// Turns the codes of a packed weight into their levels. Codes stay in their 32-bit words, and `at` takes the same one
// from each word of a vector: that needs no shuffle across lanes.
#pragma once

#include "tensor.h"

namespace ep_ops {

// In the order of weights.py.
enum class Code : int64_t {
  kNibbles,  // any 16 levels
  kHalves,   // 16 levels that are multiples of 0.5
  kInt8,
  kE4m3,
  kBytes,  // any 256 levels
};

constexpr int per_word(Code code) { return code == Code::kNibbles || code == Code::kHalves ? 8 : 4; }

// Byte `index` of each word as its highest, above zeros. As a signed integer, that is the byte times 2**24.
EP_INLINE Ints on_top(Bits words, int index) {
  if (index == 0) return bit_cast<Ints>(words << 24);
  if (index == 3) return bit_cast<Ints>(words & 0xff000000U);
  return bit_cast<Ints>(shuffle_bytes(words, ((lanes() % 4 * 4 + index) << 24) | 0x808080U));
}

// Byte `index` of each word as e4m3, divided by 256. It goes through fp16, whose subnormal numbers cost nothing to
// convert. A NaN comes as a number.
EP_INLINE Vec from_e4m3(Bits words, int index) {
  const Bits on_top = unzip_halves(words) << (index % 2 == 0 ? 8 : 0);
  const Bits halves = bit_cast<Bits>(bit_cast<Shorts>(on_top) >> 1) & 0xbf80bf80U;
  return from_f16(load<Halves>(bit_cast<const char*>(&halves) + index / 2 * sizeof(Halves)));
}

// The least byte is the subnormal 2**-127. The greatest is a NaN, not an infinity.
EP_INLINE Vec from_e8m0(Bits bytes) {
  const Bits bits = bytes << 23, lowest = Bits{} + 0x400000U;
  const auto power = bit_cast<Vec>(bits > lowest ? bits : lowest);
  return fma(power, Vec{}, power);
}

// `values`, with a NaN for each word that holds e4m3's.
EP_INLINE Vec with_e4m3_nans(Vec values, Bits words) {
  return (((words & 0x7f7f7f7fU) + 0x01010101U) & 0x80808080U) != 0 ? splat(__builtin_nanf("")) : values;
}

template <Code C>
class Decoder {
 public:
  static constexpr int kPerWord = per_word(C);
  // What the results of `at` must be multiplied by.
  static constexpr float kUnit = C == Code::kHalves ? 0x1p-25F
                                 : C == Code::kInt8 ? 0x1p-24F
                                 : C == Code::kE4m3 ? 256
                                                    : 1;

  explicit Decoder(const Levels& levels) : table_(levels), values_(levels.values) {
    if constexpr (C == Code::kHalves) doubled_ = load<Bits>(levels.doubled);
  }

  // The levels of code `index` of each word, counted from its low end.
  EP_INLINE Vec at(Bits words, int index) const {
    if constexpr (C == Code::kNibbles) {
      return table_.at(words, index);
    } else if constexpr (C == Code::kHalves) {
      const Bits doubled = shuffle_bytes(doubled_, words >> index % 2 * 4 & 0x0f0f0f0fU);
      return __builtin_convertvector(on_top(doubled, index / 2), Vec);
    } else if constexpr (C == Code::kInt8) {
      return __builtin_convertvector(on_top(words, index), Vec);
    } else if constexpr (C == Code::kE4m3) {
      return from_e4m3(words, index);
    } else {
      Vec values;
      for (int i = 0; i < kLanes; ++i) values[i] = values_[words[i] >> 8 * index & 0xffU];
      return values;
    }
  }

  EP_INLINE Vec levels(Bits words, int index) const { return at(words, index) * kUnit; }

  // The scales to multiply the levels of `words` by.
  EP_INLINE static Vec scales(Vec given, Bits words) { return C == Code::kE4m3 ? with_e4m3_nans(given, words) : given; }

 private:
  Table table_;
  Bits doubled_{};
  const float* values_;
};

// Calls body with the code as a compile-time constant.
template <class Body>
EP_INLINE void with_code(Code code, Body body) {
  // AVX-512 looks any 16 levels up in one instruction. Elsewhere only bytes are looked up that fast.
  constexpr Code kForHalves = kLanes == 16 ? Code::kNibbles : Code::kHalves;
  if (code == Code::kNibbles) {
    body(std::integral_constant<Code, Code::kNibbles>{});
  } else if (code == Code::kHalves) {
    body(std::integral_constant<Code, kForHalves>{});
  } else if (code == Code::kInt8) {
    body(std::integral_constant<Code, Code::kInt8>{});
  } else if (code == Code::kE4m3) {
    body(std::integral_constant<Code, Code::kE4m3>{});
  } else {
    body(std::integral_constant<Code, Code::kBytes>{});
  }
}

}  // namespace ep_ops
