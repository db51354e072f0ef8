#include "optim/tiles.h"

#include <algorithm>

#include "optim/kernels.h"
#include "overspill/size.h"

namespace overspill {
namespace {

// Whether the kernels' loops can read the remainder as it is. A plain one is a split master's.
bool is_split_master(const Format& format) {
  return format.is_plain() || &format == &find_format("bf16_master") ||
         &format == &find_format("fp16_master");
}

}  // namespace

Tiles::Tiles(const UpdateRule& rule, std::span<UpdateOperand> operands, size_t count)
    : step_(static_cast<uint32_t>(rule.step)), granule_(kVectorElements), left_(count) {
  lanes_.reserve(operands.size());
  for (UpdateOperand& operand : operands) {
    lanes_.push_back({&operand, operand.data});
    granule_ = std::max(granule_, operand.format->block_elements);
    tile_.prefetch |= operand.before || operand.after;
  }
  weight_ = lane_of(kWeightOperand);
  remainder_ = lane_of(kRemainderOperand);
  gradient_ = lane_of(kGradientOperand);
  for (const StateOperand& state : state_operands(rule)) state_.push_back(lane_of(state.name));

  std::vector<Lane*> decoded = state_;
  std::erase_if(decoded, [](const Lane* lane) { return lane->operand->format->is_plain(); });
  if (remainder_ != nullptr && !is_split_master(*remainder_->operand->format)) {
    decoded.push_back(remainder_);
    if (gradient_type() != DType::kFloat32) decoded.push_back(gradient_);
  }
  for (Lane* lane : decoded) lane->values.resize(kTileElements);
  // With nothing to do between tiles, one long tile is fastest.
  stride_ = tile_.prefetch || !decoded.empty() ? kTileElements : count;
}

DType Tiles::weight_type() const {
  const bool decoded = remainder_ != nullptr && !remainder_->values.empty();
  return decoded ? DType::kFloat32 : weight_->operand->format->type;
}

DType Tiles::gradient_type() const {
  return gradient_->values.empty() ? gradient_->operand->format->type : DType::kFloat32;
}

const Tile* Tiles::next() {
  if (count_ > 0) end_tile();
  count_ = left_ < granule_ ? left_ : round_down(std::min(left_, stride_), granule_);
  left_ -= count_;
  if (count_ > 0) {
    begin_tile();
    return &tile_;
  }
  for (const Lane& lane : lanes_) {
    if (lane.operand->before) lane.operand->before->add(lane.rest);
    if (lane.operand->after) lane.operand->after->add(lane.rest);
  }
  return nullptr;
}

Tiles::Lane* Tiles::lane_of(std::string_view name) {
  const auto found =
      std::ranges::find(lanes_, name, [](const Lane& lane) { return lane.operand->name; });
  return found == lanes_.end() ? nullptr : &*found;
}

// A short last tile is padded, so that its elements get the bits that they would get anywhere else.
void Tiles::begin_tile() {
  tile_.count = std::max(count_, granule_);
  for (Lane& lane : lanes_) {
    const Format& format = *lane.operand->format;
    lane.stored = lane.rest.first(format.size_bytes(count_));
    lane.rest = lane.rest.subspan(lane.stored.size());
    lane.blocks = lane.stored.data();
    if (lane.operand->before) lane.operand->before->add(lane.stored);
    if (count_ == tile_.count) continue;
    lane.padded.resize(format.size_bytes(tile_.count));
    lane.blocks = lane.padded.data();
    std::ranges::copy(lane.stored, lane.blocks);
  }
  for (Lane& lane : lanes_) {
    if (lane.values.empty()) continue;
    lane.operand->format->decode(lane.blocks, weight_->blocks, lane.values.data(), tile_.count);
  }
  tile_.remainder = remainder_ != nullptr ? remainder_->array() : nullptr;
  tile_.weight =
      weight_type() == weight_->operand->format->type ? weight_->blocks : tile_.remainder;
  tile_.gradient = gradient_->array();
  for (size_t slot = 0; slot < state_.size(); ++slot) tile_.state[slot] = state_[slot]->array();
}

void Tiles::end_tile() {
  for (Lane& lane : lanes_) {
    if (lane.values.empty() || &lane == gradient_) continue;
    // What the step made of the padding must not reach a block's scale.
    std::fill_n(lane.values.data() + count_, tile_.count - count_, 0.0F);
    lane.operand->format->encode(lane.values.data(), lane.blocks, weight_->blocks, tile_.count,
                                 step_);
  }
  for (Lane& lane : lanes_) {
    if (count_ < tile_.count && &lane != gradient_) {
      std::copy_n(lane.blocks, lane.stored.size(), lane.stored.data());
    }
    if (lane.operand->after) lane.operand->after->add(lane.stored);
  }
}

}  // namespace overspill
