// 8-bit optimizer state. docs/checkpoint-format.md describes the bytes.
//
// A step changes a second moment or a master by far less than one code, so rounding to nearest
// would freeze them. All three formats round up with the right probability instead. The noise is a
// hash of the value and the step, and so is the same wherever the value lies.

namespace overspill::HWY_NAMESPACE {

inline constexpr size_t kCodesInBlock = 64;
inline constexpr size_t kCodedBlockBytes = sizeof(float) + kCodesInBlock;

// A byte. It is spread evenly over values that differ only in their last bits, and over steps.
template <class D>
HWY_INLINE auto noise_of(D /*d*/, hn::Vec<D> values, uint32_t step) {
  const hn::RebindToUnsigned<D> u32;
  const auto mixed = hn::Mul(hn::BitCast(u32, values), hn::Set(u32, 0x9E3779B1U));
  return hn::ShiftRight<24>(hn::Add(mixed, hn::Set(u32, step * 0x6A09E667U)));
}

// A code is linear in the moment's fourth root. With a square root, a small first moment would be
// far coarser than the root of its second moment, and their quotient could be large.
template <class V>
HWY_INLINE V fourth_root(V magnitude) {
  return hn::Sqrt(hn::Sqrt(magnitude));
}

struct FirstMoment {
  using Code = int8_t;
  static constexpr float kMostCode = 127;

  template <class D, class V>
  static HWY_INLINE V code(D /*d*/, V level, V value) {
    return hn::CopySignToAbs(level, value);
  }
};

// Only zero gets the code 0, since a second moment is a divisor.
struct SecondMoment {
  using Code = uint8_t;
  static constexpr float kMostCode = 255;

  template <class D, class V>
  static HWY_INLINE V code(D d, V level, V value) {
    return hn::IfThenElseZero(hn::Gt(value, hn::Zero(d)), hn::Max(level, hn::Set(d, 1.0F)));
  }
};

template <class Moment>
void decode_moment(const std::byte* blocks, const std::byte* /*weights*/, float* values,
                   size_t count) {
  const Tag<float> d;
  const hn::RebindToSigned<Tag<float>> i32;
  const hn::Rebind<typename Moment::Code, Tag<float>> narrow;
  for (; count > 0; count -= kCodesInBlock, values += kCodesInBlock, blocks += kCodedBlockBytes) {
    float scale = 0;
    std::memcpy(&scale, blocks, sizeof(scale));
    const auto* codes = reinterpret_cast<const typename Moment::Code*>(blocks + sizeof(scale));
    for (size_t i = 0; i < kCodesInBlock; i += hn::Lanes(d)) {
      const auto code = hn::ConvertTo(d, hn::PromoteTo(i32, hn::LoadU(narrow, codes + i)));
      const auto root = hn::Mul(code, hn::Set(d, scale));
      hn::StoreU(hn::Mul(hn::Mul(root, root), hn::Mul(root, hn::Abs(root))), d, values + i);
    }
  }
}

// NaN counts as zero, and infinity as a large number, so that neither spoils its block.
template <class D>
HWY_INLINE hn::Vec<D> magnitude_of(D d, hn::Vec<D> values) {
  return hn::Min(hn::IfThenZeroElse(hn::IsNaN(values), hn::Abs(values)), hn::Set(d, 0x1p126F));
}

template <class Moment>
void encode_moment(const float* values, std::byte* blocks, std::byte* /*weights*/, size_t count,
                   uint32_t step) {
  const Tag<float> d;
  const hn::RebindToSigned<Tag<float>> i32;
  const hn::Rebind<typename Moment::Code, Tag<float>> narrow;
  for (; count > 0; count -= kCodesInBlock, values += kCodesInBlock, blocks += kCodedBlockBytes) {
    auto largest = hn::Zero(d);
    for (size_t i = 0; i < kCodesInBlock; i += hn::Lanes(d)) {
      largest = hn::Max(largest, magnitude_of(d, hn::LoadU(d, values + i)));
    }
    const float scale = hn::GetLane(fourth_root(hn::MaxOfLanes(d, largest))) / Moment::kMostCode;
    std::memcpy(blocks, &scale, sizeof(scale));
    const auto factor = hn::Set(d, scale > 0 ? 1 / scale : 0);
    auto* codes = reinterpret_cast<typename Moment::Code*>(blocks + sizeof(scale));
    for (size_t i = 0; i < kCodesInBlock; i += hn::Lanes(d)) {
      const auto value = hn::LoadU(d, values + i);
      // In 256ths of a code, and then in integers, so that no target can fuse the two steps.
      const auto exact = hn::Mul(fourth_root(magnitude_of(d, value)), factor);
      const auto fine = hn::ConvertTo(i32, hn::Mul(exact, hn::Set(d, 256.0F)));
      const auto noise = hn::BitCast(i32, noise_of(d, value, step));
      const auto level = hn::ConvertTo(d, hn::ShiftRight<8>(hn::Add(fine, noise)));
      const auto code = Moment::code(d, hn::Min(level, hn::Set(d, Moment::kMostCode)), value);
      hn::StoreU(hn::DemoteTo(narrow, hn::ConvertTo(i32, code)), narrow, codes + i);
    }
  }
}

// A bf16 weight's master in 24 bits: the remainder is the upper byte of a usual one.
inline void decode_short_master(const std::byte* blocks, const std::byte* weights, float* values,
                                size_t count) {
  const Tag<float> d;
  const hn::RebindToSigned<Tag<float>> i32;
  const hn::Rebind<int8_t, Tag<float>> i8;
  const auto* weight = reinterpret_cast<const uint16_t*>(weights);
  const auto* remainder = reinterpret_cast<const int8_t*>(blocks);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto low = hn::ShiftLeft<8>(hn::PromoteTo(i32, hn::LoadU(i8, remainder + i)));
    const auto bits = hn::Add(hn::BitCast(i32, BFloat16::load(d, weight + i)), low);
    hn::StoreU(hn::BitCast(d, bits), d, values + i);
  }
}

inline void encode_short_master(const float* values, std::byte* blocks, std::byte* weights,
                                size_t count, uint32_t step) {
  const Tag<float> d;
  const hn::RebindToUnsigned<Tag<float>> u32;
  const hn::Rebind<uint16_t, Tag<float>> u16;
  const hn::Rebind<uint8_t, Tag<float>> u8;
  auto* weight = reinterpret_cast<uint16_t*>(weights);
  auto* remainder = reinterpret_cast<uint8_t*>(blocks);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto master = hn::LoadU(d, values + i);
    const auto noise = noise_of(d, master, step);
    const auto bits = hn::ShiftRight<8>(hn::Add(BFloat16::bits_to_round(d, master), noise));
    const auto high = hn::ShiftRight<8>(hn::Add(bits, hn::Set(u32, 0x80)));
    hn::StoreU(hn::TruncateTo(u16, high), u16, weight + i);
    hn::StoreU(hn::TruncateTo(u8, bits), u8, remainder + i);
  }
}

inline constexpr auto& decode_first_moment = decode_moment<FirstMoment>;
inline constexpr auto& encode_first_moment = encode_moment<FirstMoment>;
inline constexpr auto& decode_second_moment = decode_moment<SecondMoment>;
inline constexpr auto& encode_second_moment = encode_moment<SecondMoment>;

}  // namespace overspill::HWY_NAMESPACE

#if HWY_ONCE
namespace overspill {

inline bool add_moment_format(std::string_view name, Format::Decode decode, Format::Encode encode) {
  return add_format({.name = name,
                     .block_elements = HWY_NAMESPACE::kCodesInBlock,
                     .block_bytes = HWY_NAMESPACE::kCodedBlockBytes,
                     .decode = decode,
                     .encode = encode});
}

HWY_EXPORT(decode_first_moment);
HWY_EXPORT(encode_first_moment);
const bool kFirstMoment =
    add_moment_format("first_moment_8bit", OVERSPILL_DISPATCH(decode_first_moment),
                      OVERSPILL_DISPATCH(encode_first_moment));

HWY_EXPORT(decode_second_moment);
HWY_EXPORT(encode_second_moment);
const bool kSecondMoment =
    add_moment_format("second_moment_8bit", OVERSPILL_DISPATCH(decode_second_moment),
                      OVERSPILL_DISPATCH(encode_second_moment));

HWY_EXPORT(decode_short_master);
HWY_EXPORT(encode_short_master);
const bool kShortMaster = add_format({.name = "bf16_short_master",
                                      .block_bytes = sizeof(int8_t),
                                      .remainder_of = DType::kBFloat16,
                                      .decode = OVERSPILL_DISPATCH(decode_short_master),
                                      .encode = OVERSPILL_DISPATCH(encode_short_master)});

}  // namespace overspill
#endif
