// The loop behind overspill/decode.h.

namespace overspill::HWY_NAMESPACE {
namespace {

constexpr size_t kStripCodes = 1024;

// Returns the codes of a strip of one row, a byte each, with room to read a vector past their end.
const uint8_t* unpack_strip(const CodedMatrix& matrix, size_t first, size_t count,
                            uint8_t* HWY_RESTRICT buffer) {
  if (matrix.table.size() != 16) {
    return static_cast<uint8_t*>(std::memcpy(buffer, &matrix.codes[first], count));
  }
  const uint8_t* codes = &matrix.codes[first / 2];
  const size_t size = (count + 1) / 2;
  const int shift = matrix.is_high_first ? 4 : 0;
  const Tag<uint16_t> d;
  const hn::Rebind<uint8_t, Tag<uint16_t>> bytes;
  const auto mask = hn::Set(d, 15);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= size; i += hn::Lanes(d)) {
    const auto pairs = hn::PromoteTo(d, hn::LoadU(bytes, codes + i));
    const auto earlier = hn::And(hn::ShiftRightSame(pairs, shift), mask);
    const auto later = hn::And(hn::ShiftRightSame(pairs, 4 - shift), mask);
    hn::StoreU(hn::Or(earlier, hn::ShiftLeft<8>(later)), d,
               reinterpret_cast<uint16_t*>(buffer) + i);
  }
  for (; i < size; ++i) {
    buffer[2 * i] = (codes[i] >> shift) & 15;
    buffer[2 * i + 1] = (codes[i] >> (4 - shift)) & 15;
  }
  return buffer;
}

HWY_INLINE auto load_codes(const uint8_t* codes) {
  return hn::PromoteTo(Tag<int32_t>(), hn::LoadU(hn::Rebind<uint8_t, Tag<int32_t>>(), codes));
}

// A table of 16 fits one or two wide vectors, which is much faster than a gather.
template <bool kIsShort, class D>
HWY_INLINE hn::Vec<D> look_up(D d, const hn::TFromD<D>* table,
                              hn::Vec<hn::RebindToSigned<D>> places) {
  [[maybe_unused]] const hn::RebindToSigned<D> i32;
#if !HWY_HAVE_SCALABLE
  if constexpr (kIsShort && hn::MaxLanes(D()) == 16) {
    return hn::TableLookupLanes(hn::LoadU(d, table), hn::IndicesFromVec(d, places));
  } else if constexpr (kIsShort && hn::MaxLanes(D()) == 8) {
    const auto lanes = hn::IndicesFromVec(d, hn::And(places, hn::Set(i32, 7)));
    return hn::IfThenElse(hn::RebindMask(d, hn::Gt(places, hn::Set(i32, 7))),
                          hn::TableLookupLanes(hn::LoadU(d, table + 8), lanes),
                          hn::TableLookupLanes(hn::LoadU(d, table), lanes));
  }
#endif
  return hn::GatherIndex(d, table, places);
}

template <class Type, bool kIsShort>
void decode_row(const CodedMatrix& matrix, size_t row, typename Type::Element* out) {
  using Element = typename Type::Element;
  const Tag<float> d;
  const size_t columns = matrix.columns;
  const size_t width = matrix.block_columns;
  const float* table = matrix.table.data();
  const float* scale = &matrix.scales[row / matrix.block_rows * ((columns + width - 1) / width)];
  size_t block_end = width;
  HWY_ALIGN std::array<uint8_t, kStripCodes + kVectorElements> buffer{};
  HWY_ALIGN std::array<Element, kVectorElements> tail{};
  for (size_t begin = 0; begin < columns; begin += kStripCodes) {
    const size_t end = std::min(columns, begin + kStripCodes);
    const uint8_t* codes = unpack_strip(matrix, row * columns + begin, end - begin, buffer.data());
    for (size_t i = begin; i < end; i += hn::Lanes(d)) {
      if (i >= block_end) {
        block_end += width;
        ++scale;
      }
      const auto values =
          hn::Mul(look_up<kIsShort>(d, table, load_codes(codes + (i - begin))), hn::Set(d, *scale));
      const bool is_whole = i + hn::Lanes(d) <= end;
      Element* target = is_whole ? out + i : tail.data();
      if constexpr (std::is_same_v<Element, float>) {
        hn::StoreU(values, d, target);
      } else {
        Type::store(d, values, target);
      }
      if (!is_whole) std::memcpy(out + i, target, (end - i) * sizeof(Element));
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
// The usual case: 4-bit codes, 16-bit results and whole blocks. Only a block's 16 values are scaled
// and rounded, and each byte of codes then picks two of them.
template <class Type>
void decode_pairs(const CodedMatrix& matrix, size_t row, uint16_t* HWY_RESTRICT out) {
  const Tag<float> d;
  const Tag<int32_t> i32;
  const hn::Rebind<uint16_t, Tag<int32_t>> u16;
  const size_t width = matrix.block_columns;
  const size_t blocks = matrix.columns / width;
  const float* table = matrix.table.data();
  const float* scales = &matrix.scales[row / matrix.block_rows * blocks];
  const uint8_t* codes = &matrix.codes[row * matrix.columns / 2];
  const bool is_high_first = matrix.is_high_first;
  HWY_ALIGN std::array<uint16_t, 16> rounded{};
  HWY_ALIGN std::array<int32_t, 16> for_low{};  // in the half of a pair that the low code fills
  HWY_ALIGN std::array<int32_t, 16> for_high{};
  for (size_t block = 0; block < blocks; ++block) {
    for (size_t i = 0; i < rounded.size(); i += hn::Lanes(d)) {
      Type::store(d, hn::Mul(hn::LoadU(d, table + i), hn::Set(d, scales[block])), &rounded[i]);
      const auto first = hn::PromoteTo(i32, hn::LoadU(u16, &rounded[i]));
      const auto second = hn::ShiftLeft<16>(first);
      hn::StoreU(is_high_first ? second : first, i32, &for_low[i]);
      hn::StoreU(is_high_first ? first : second, i32, &for_high[i]);
    }
    for (size_t i = 0; i < width / 2; i += hn::Lanes(d)) {
      const auto pairs = load_codes(codes);
      const auto low = look_up<true>(i32, for_low.data(), hn::And(pairs, hn::Set(i32, 15)));
      const auto high = look_up<true>(i32, for_high.data(), hn::ShiftRight<4>(pairs));
      const hn::Repartition<uint16_t, Tag<int32_t>> halves;
      hn::StoreU(hn::BitCast(halves, hn::Or(low, high)), halves, out);
      codes += hn::Lanes(d);
      out += 2 * hn::Lanes(d);
    }
  }
}

#endif

template <class Type>
void decode_as(const CodedMatrix& matrix, size_t first_row, size_t end_row, void* out) {
  auto run = matrix.table.size() == 16 ? decode_row<Type, true> : decode_row<Type, false>;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (sizeof(typename Type::Element) == 2) {
    const size_t width = matrix.block_columns;
    if (matrix.table.size() == 16 && width % 32 == 0 && matrix.columns % width == 0) {
      run = decode_pairs<Type>;
    }
  }
#endif
  for (size_t row = first_row; row < end_row; ++row) {
    run(matrix, row, static_cast<typename Type::Element*>(out) + row * matrix.columns);
  }
}

void decode_kernel(const CodedMatrix& matrix, size_t first_row, size_t end_row, DType type,
                   void* out) {
  if (type == DType::kBFloat16) return decode_as<BFloat16>(matrix, first_row, end_row, out);
  if (type == DType::kFloat16) return decode_as<Float16>(matrix, first_row, end_row, out);
  decode_as<Plain<float>>(matrix, first_row, end_row, out);
}

}  // namespace
}  // namespace overspill::HWY_NAMESPACE
