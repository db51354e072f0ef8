// The fp32 master of a 16-bit weight, stored as the weight and a remainder. The bits are described
// at remainder_type, in overspill/optimizer.h.

namespace overspill::HWY_NAMESPACE {

struct BFloat16Master : BFloat16 {
  using Remainder = int16_t;

  template <class D>
  static HWY_INLINE hn::Vec<D> load_master(D d, const uint16_t* weight, const int16_t* remainder,
                                           size_t i) {
    const hn::RebindToSigned<D> i32;
    const hn::Rebind<int16_t, D> i16;
    const auto low = hn::PromoteTo(i32, hn::LoadU(i16, remainder + i));
    return hn::BitCast(d, hn::Add(hn::BitCast(i32, load(d, weight + i)), low));
  }

  template <class D>
  static HWY_INLINE void store_master(D d, hn::Vec<D> master, uint16_t* weight, int16_t* remainder,
                                      size_t i) {
    const hn::RebindToUnsigned<D> u32;
    const hn::Rebind<uint16_t, D> u16;
    const hn::Rebind<int16_t, D> i16;
    const auto bits = bits_to_round(d, master);
    const auto high = hn::ShiftRight<16>(hn::Add(bits, hn::Set(u32, 0x8000)));
    hn::StoreU(hn::TruncateTo(u16, high), u16, weight + i);
    hn::StoreU(hn::BitCast(i16, hn::TruncateTo(u16, bits)), i16, remainder + i);
  }
};

struct Float16Master : Float16 {
  using Remainder = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load_master(D d, const uint16_t* weight, const float* remainder,
                                           size_t i) {
    // A plain sum would turn a weight of -0 into +0.
    return hn::Sub(load(d, weight + i), hn::Sub(hn::Zero(d), hn::LoadU(d, remainder + i)));
  }

  template <class D>
  static HWY_INLINE void store_master(D d, hn::Vec<D> master, uint16_t* weight, float* remainder,
                                      size_t i) {
    const auto halves = narrow_to_half(d, master);
    const auto rounded = widen_half(d, halves);
    hn::StoreU(halves, hn::Rebind<uint16_t, D>(), weight + i);
    hn::StoreU(hn::IfThenElseZero(hn::IsFinite(rounded), hn::Sub(master, rounded)), d,
               remainder + i);
  }
};

template <class Master>
void decode_master(const std::byte* blocks, const std::byte* weights, float* values, size_t count) {
  const Tag<float> d;
  const auto* weight = reinterpret_cast<const uint16_t*>(weights);
  const auto* remainder = reinterpret_cast<const typename Master::Remainder*>(blocks);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    hn::StoreU(Master::load_master(d, weight, remainder, i), d, values + i);
  }
}

template <class Master>
void encode_master(const float* values, std::byte* blocks, std::byte* weights, size_t count,
                   uint32_t /*step*/) {
  const Tag<float> d;
  auto* weight = reinterpret_cast<uint16_t*>(weights);
  auto* remainder = reinterpret_cast<typename Master::Remainder*>(blocks);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    Master::store_master(d, hn::LoadU(d, values + i), weight, remainder, i);
  }
}

inline constexpr auto& decode_bf16_master = decode_master<BFloat16Master>;
inline constexpr auto& encode_bf16_master = encode_master<BFloat16Master>;
inline constexpr auto& decode_fp16_master = decode_master<Float16Master>;
inline constexpr auto& encode_fp16_master = encode_master<Float16Master>;

}  // namespace overspill::HWY_NAMESPACE

#if HWY_ONCE
namespace overspill {

HWY_EXPORT(decode_bf16_master);
HWY_EXPORT(encode_bf16_master);
const bool kBFloat16Master = add_format({.name = "bf16_master",
                                         .block_bytes = sizeof(int16_t),
                                         .remainder_of = DType::kBFloat16,
                                         .decode = OVERSPILL_DISPATCH(decode_bf16_master),
                                         .encode = OVERSPILL_DISPATCH(encode_bf16_master)});

HWY_EXPORT(decode_fp16_master);
HWY_EXPORT(encode_fp16_master);
const bool kFloat16Master = add_format({.name = "fp16_master",
                                        .block_bytes = sizeof(float),
                                        .remainder_of = DType::kFloat16,
                                        .decode = OVERSPILL_DISPATCH(decode_fp16_master),
                                        .encode = OVERSPILL_DISPATCH(encode_fp16_master)});

}  // namespace overspill
#endif
