#include "overspill/coordinator.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "overspill/error.h"

namespace overspill {
namespace {

// A step ends with its slowest rank anyway, so waiting costs less than a round without it.
constexpr double kRoundPatienceSeconds = 5;
// How long the missing ranks must be seen inside one call of torch.distributed. The waiting ranks
// may have been through that call already, so a costlier mistake gets a longer time.
constexpr double kBlockedForRoundSeconds = 0.15;
constexpr double kBlockedForOptionalSeconds = 2;
constexpr double kBlockedForFailureSeconds = 15;
constexpr size_t kMostRanksNamed = 16;

}  // namespace

std::string name_ranks(std::span<const size_t> ranks) {
  if (ranks.size() < 2) return fmt::format("rank {}", fmt::join(ranks, ""));
  if (ranks.size() > kMostRanksNamed) {
    return fmt::format("ranks {} and {} more", fmt::join(ranks.first(kMostRanksNamed), ", "),
                       ranks.size() - kMostRanksNamed);
  }
  return fmt::format("ranks {} and {}", fmt::join(ranks.first(ranks.size() - 1), ", "),
                     ranks.back());
}

Coordinator::Coordinator(size_t ranks, double timeout_seconds)
    : ranks_(ranks), timeout_seconds_(timeout_seconds) {}

std::vector<Decision> Coordinator::arrive(size_t rank, Arrival arrival, double now) {
  Rank& self = at(rank);
  count_drops(arrival.dropped);
  self.present = true;
  self.arrival = std::move(arrival);
  self.absent = false;
  last_arrival_ = now;
  decide(now);
  return std::exchange(decisions_, {});
}

std::vector<Decision> Coordinator::hear(size_t rank, Heartbeat heartbeat, double now) {
  Rank& self = at(rank);
  if (heartbeat.call_number != self.heartbeat.call_number ||
      heartbeat.call != self.heartbeat.call ||
      heartbeat.collectives != self.heartbeat.collectives) {
    self.heartbeat_began = now;
  }
  self.heartbeat = std::move(heartbeat);
  self.heartbeat_heard = now;
  if (rank == 0) decide(now);  // rank 0's heartbeats drive the timeouts
  return std::exchange(decisions_, {});
}

Coordinator::Rank& Coordinator::at(size_t rank) {
  if (rank >= ranks_.size()) throw Error(fmt::format("Rank {} is not in this job.", rank));
  return ranks_[rank];
}

void Coordinator::count_drops(std::span<const uint64_t> tensors) {
  for (const uint64_t tensor : tensors) {
    if (++drops_[tensor] < ranks_.size()) continue;
    drops_.erase(tensor);
    for (Rank& rank : ranks_) rank.released.push_back(tensor);
  }
}

void Coordinator::decide(double now) {
  std::vector<size_t> missing;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!ranks_[rank].present) missing.push_back(rank);
  }
  if (missing.empty()) return decide_with_all();
  if (missing.size() < ranks_.size()) decide_without(missing, now);
}

void Coordinator::decide_with_all() {
  std::vector<size_t> askers = waiting_for(Purpose::kRound);
  const bool in_step = std::ranges::all_of(ranks_, [&](const Rank& rank) {
    return rank.arrival.collectives == ranks_.front().arrival.collectives;
  });
  if (in_step || askers.empty()) {
    const Decision round{
        .outcome = Outcome::kRound, .gather = wanted_by_all(), .reduce = ready_on_all()};
    if (!round.gather.empty() || !round.reduce.empty()) return tell_all(round);
  }
  if (askers.empty()) return decide_barrier();
  if (askers.size() < ranks_.size() || !in_step) return tell(askers, {.outcome = Outcome::kAlone});

  // The ranks in front wait, so that all are back in step at the next tensor that all use.
  int64_t last = std::numeric_limits<int64_t>::max();
  for (const Rank& rank : ranks_) last = std::min(last, rank.arrival.position);
  std::erase_if(askers, [&](size_t rank) { return ranks_[rank].arrival.position != last; });
  tell(askers, {.outcome = Outcome::kCatchUp});
}

void Coordinator::decide_barrier() {
  const Arrival& first = ranks_.front().arrival;
  const auto all_share = [&](std::string Arrival::* field) {
    return std::ranges::all_of(
        ranks_, [&](const Rank& rank) { return rank.arrival.*field == first.*field; });
  };
  if (all_share(&Arrival::barrier)) {
    return tell_all({.outcome = all_share(&Arrival::digest) ? Outcome::kMet : Outcome::kMetApart});
  }
  if (const auto optional = waiting_for(Purpose::kOptional); !optional.empty()) {
    return tell(optional, {.outcome = Outcome::kAlone});
  }
  const char* hint =
      waiting_for(Purpose::kLeaving).empty()
          ? "A backward() counts only if its loss depends on the model. For gradients on one "
            "rank alone, use torch.autograd.grad."
          : "If one has ended early, see its log, or give each the same number of batches.";
  tell_all(
      {.outcome = Outcome::kFailed,
       .error = fmt::format("The ranks have parted ways: {}. All must page models, call backward() "
                            "and step(), and load checkpoints equally often and in one order. {}",
                            describe(), hint)});
}

void Coordinator::decide_without(std::span<const size_t> missing, double now) {
  const double waited = now - last_arrival_;
  double least_blocked = std::numeric_limits<double>::infinity();
  bool given_up = false;
  for (const size_t rank : missing) {
    const double blocked = seconds_blocked(ranks_[rank]);
    least_blocked = std::min(least_blocked, blocked);
    ranks_[rank].absent |= blocked >= kBlockedForRoundSeconds ||
                           waited >= std::min(kRoundPatienceSeconds, timeout_seconds_ / 2);
    given_up |= ranks_[rank].absent;
  }
  if (given_up) tell(waiting_for(Purpose::kRound), {.outcome = Outcome::kAlone});

  const bool late = std::min(waited, now - last_progress_) >= timeout_seconds_;
  const auto optional = waiting_for(Purpose::kOptional);
  if (!optional.empty() && (late || least_blocked >= kBlockedForOptionalSeconds)) {
    return tell(optional, {.outcome = Outcome::kAlone});
  }
  if (least_blocked >= std::min(kBlockedForFailureSeconds, timeout_seconds_ / 2)) {
    tell_all({.outcome = Outcome::kFailed,
              .error = fmt::format("The ranks are waiting for each other: {}. Make the same calls "
                                   "in the same order on every rank.",
                                   describe())});
  } else if (late && !waiting_for(Purpose::kRequired).empty()) {
    tell_all({.outcome = Outcome::kFailed,
              .error = fmt::format("Nothing has moved for {:g} s: {}. Make the same calls on every "
                                   "rank, or raise `rank_timeout` if one has other work that long.",
                                   timeout_seconds_, describe())});
  }
}

std::vector<uint64_t> Coordinator::wanted_by_all() const {
  std::unordered_map<uint64_t, size_t> votes;
  for (const Rank& rank : ranks_) {
    for (const uint64_t tensor : rank.arrival.wanted) ++votes[tensor];
  }
  std::vector<uint64_t> wanted = ranks_.front().arrival.wanted;
  std::erase_if(wanted, [&](uint64_t tensor) { return votes[tensor] != ranks_.size(); });
  return wanted;
}

// A rank that has ended its backward pass without some gradient contributes zeros.
std::vector<uint64_t> Coordinator::ready_on_all() const {
  std::unordered_map<uint64_t, size_t> votes;
  std::vector<uint64_t> ready;
  size_t unfinished = 0;
  for (const Rank& rank : ranks_) {
    const size_t vote = rank.arrival.ends_backward ? 0 : 1;
    unfinished += vote;
    for (const uint64_t weight : rank.arrival.ready) {
      if (!votes.contains(weight)) ready.push_back(weight);
      votes[weight] += vote;
    }
  }
  std::erase_if(ready, [&](uint64_t weight) { return votes[weight] != unfinished; });
  return ready;
}

// How long a missing rank has been in a collective of the script's, since the last arrival.
// A GPU's collective does not hold up the host, but is counted.
double Coordinator::seconds_blocked(const Rank& rank) const {
  const auto behind = [&](const Rank& other) {
    return other.present && other.arrival.collectives < rank.heartbeat.collectives;
  };
  if (rank.heartbeat.call.empty() &&
      (rank.heartbeat.collectives == 0 || std::ranges::none_of(ranks_, behind))) {
    return 0;
  }
  return std::max(0.0, rank.heartbeat_heard - std::max(rank.heartbeat_began, last_arrival_));
}

std::vector<size_t> Coordinator::waiting_for(Purpose purpose) const {
  std::vector<size_t> found;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].present && ranks_[rank].arrival.purpose == purpose) found.push_back(rank);
  }
  return found;
}

std::string Coordinator::describe() const {
  std::map<std::string, std::vector<size_t>> places;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Rank& self = ranks_[rank];
    const std::string& call = self.heartbeat.call;
    places[self.present    ? "at " + self.arrival.barrier
           : !call.empty() ? "in torch.distributed." + call + "()"
                           : "elsewhere"]
        .push_back(rank);
  }
  std::vector<std::string> parts;
  parts.reserve(places.size());
  for (const auto& [place, ranks] : places) {
    parts.push_back(
        fmt::format("{} {} {}", name_ranks(ranks), ranks.size() > 1 ? "are" : "is", place));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

void Coordinator::tell(std::span<const size_t> ranks, const Decision& decision) {
  for (const size_t rank : ranks) {
    Decision& own = decisions_.emplace_back(decision);
    own.rank = rank;
    own.released = std::exchange(ranks_[rank].released, {});
    ranks_[rank].present = false;
  }
}

void Coordinator::tell_all(const Decision& decision) {
  std::vector<size_t> all(ranks_.size());
  std::iota(all.begin(), all.end(), 0);
  tell(all, decision);
}

}  // namespace overspill
