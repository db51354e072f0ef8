// Saves and opens by several ranks.
#include <sys/resource.h>

#include <array>
#include <set>

#include "base/defer.h"
#include "checkpoint/cluster.h"
#include "engine/rig.h"
#include "support/errors.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;
using Rank = Cluster::Rank;
using Entries = std::vector<Entry>;

constexpr std::string_view kShared = "file system that all hosts share";

std::string on(size_t rank) { return "On rank " + std::to_string(rank) + ": "; }

// This rank's shard of a ramp from `start`.
Entry shard_entry(const std::string& name, uint64_t count, const Peers& peers, float start) {
  const Shard own = shard_of(count, peers.rank, peers.size);
  const Producer produce = [=](uint64_t offset_bytes, std::span<std::byte> out) {
    const uint64_t first = own.begin + offset_bytes / sizeof(float);
    std::memcpy(out.data(), ramp(out.size() / sizeof(float), start + first).data(), out.size());
  };
  return {name, {"F32", {count}}, produce, Part::kWeights, own};
}

Floats read_shard(Checkpoint& checkpoint, const std::string& name, Shard shard) {
  Floats values(shard.end - shard.begin);
  checkpoint.read(name, shard.begin * sizeof(float), std::as_writable_bytes(std::span(values)));
  return values;
}

class Ranks : public testing::Test {
 protected:
  static constexpr uint64_t kCount = 192;  // three ranks have 64 each

  SaveResult save(Rank& rank, const std::string& tag, Entries entries,
                  std::optional<Engine> engine = {}) const {
    return Save(std::move(engine), std::move(entries),
                {.folder = root, .tag = tag, .peers = rank.peers}, rank.io)
        .run();
  }

  std::string save_ramp(Cluster& cluster, const std::string& tag, float start) const {
    return cluster.run(
        [&](Rank& rank) { save(rank, tag, {shard_entry("a", kCount, rank.peers, start)}); });
  }

  void save_ramp(const std::string& tag, float start) const {
    Cluster cluster(3);
    ASSERT_EQ(save_ramp(cluster, tag, start), "");
  }

  // Each rank must get its shard of that ramp, unless all fail.
  std::string open_ramp(Cluster& cluster, float start, const OpenOptions& options = {}) const {
    return cluster.run([&](Rank& rank) {
      OpenOptions joint = options;
      joint.peers = rank.peers;
      auto checkpoint = open_checkpoint(root, joint, rank.io);
      ASSERT_TRUE(checkpoint);
      const Shard own = shard_of(kCount, rank.peers.rank, rank.peers.size);
      EXPECT_EQ(read_shard(*checkpoint, "a", own), ramp(own.end - own.begin, start + own.begin));
    });
  }

  // Where the latest checkpoint's ramp starts.
  [[nodiscard]] float latest() const {
    Cluster alone(1);
    auto checkpoint = open_checkpoint(root, {.fall_back = false}, alone[0].io);
    const Floats values = read_shard(checkpoint.value(), "a", {0, kCount});
    EXPECT_EQ(values, ramp(kCount, values[0]));
    return values[0];
  }

  [[nodiscard]] std::set<std::string> listing() const {
    std::set<std::string> names;
    for (const fs::path& path : fs::recursive_directory_iterator(root)) names.insert(path);
    return names;
  }

  TempFolder folder;
  fs::path root = folder.path() / "caf\xE9";  // not UTF-8, as the texts between ranks must be
};

TEST(Shards, AreAlignedAndMayBeEmpty) {
  EXPECT_EQ(shard_length(0, 3), 0);
  EXPECT_EQ(shard_length(192, 3), 64);
  EXPECT_EQ(shard_length(193, 3), 128);
  EXPECT_EQ(shard_of(193, 1, 3), (Shard{128, 193}));
  EXPECT_EQ(shard_of(193, 2, 3), (Shard{193, 193}));
}

TEST_F(Ranks, WhatAnyNumberSavesAnyNumberLoads) {
  std::vector<uint64_t> counts{3 * 65'536 + 1};  // shards of just over a chunk
  for (const uint64_t edge : {1, 16, 32, 48, 80, 1024, 3072, 131'072}) {
    counts.insert(counts.end(), {edge - 1, edge, edge + 1});
  }
  Rig rig(64 * kMiB);
  std::mutex engine;  // is for one thread at a time
  for (const size_t savers : {1, 2, 3, 5}) {
    std::vector<Entries> entries(savers);
    for (size_t rank = 0; rank < savers; ++rank) {
      for (const uint64_t count : counts) {
        Entry entry = shard_entry(std::to_string(count), count, {rank, savers}, savers);
        const auto [begin, end] = *entry.range;
        if (begin == end && (count > 0 || rank > 0)) continue;
        entries[rank].push_back(entry);
        if (count == 0) continue;
        entry.name += " paged";
        entry.source = rig.weight(ramp(end - begin, savers + begin));
        entries[rank].push_back(entry);
      }
      entries[rank].push_back(shard_entry("own" + std::to_string(rank), 5, {}, rank));
      entries[rank].back().range.reset();
    }
    ASSERT_EQ(Cluster(savers).run(
                  [&](Rank& rank) { save(rank, "same", entries[rank.peers.rank], rig.engine()); }),
              "");
    for (const size_t loaders : {1, 3, 4}) {
      EXPECT_EQ(Cluster(loaders).run([&](Rank& rank) {
        Checkpoint checkpoint = open_checkpoint(root, {.peers = rank.peers}, rank.io).value();
        EXPECT_EQ(listing().size(), checkpoint.manifest().files.size() + 3);
        EXPECT_EQ(read_shard(checkpoint, "own" + std::to_string(savers - 1), {0, 5}),
                  ramp(5, savers - 1));
        for (const uint64_t count : counts) {
          const auto [begin, end] = shard_of(count, rank.peers.rank, loaders);
          const Floats expected = ramp(end - begin, savers + begin);
          EXPECT_EQ(read_shard(checkpoint, std::to_string(count), {begin, end}), expected);
          if (begin == end) continue;
          const std::scoped_lock lock(engine);
          const TensorRef target = rig->create_weight(DType::kFloat32, end - begin);
          checkpoint.load(std::to_string(count) + " paged", rig.engine(), target,
                          begin * sizeof(float));
          EXPECT_EQ(rig.read(target), expected);
        }
      }),
                "");
    }
  }
  Checkpoint checkpoint(root / "same");
  const TensorRef target = rig.weight(ramp(16, 0));
  EXPECT_THROW(checkpoint.load("32", rig.engine(), target), CheckpointError);
  EXPECT_THROW(checkpoint.load("32", rig.engine(), target, 17 * sizeof(float)), CheckpointError);
  EXPECT_EQ(rig.read(target), ramp(16, 0));
}

TEST_F(Ranks, AFailureAtAnyStepOfAnyRankReachesAll) {
  for (const std::string tag : {"old", "new"}) {
    for (size_t culprit = 0; culprit < 3; ++culprit) {
      for (int step = 0, steps = 1; step < steps; ++step) {
        fs::remove_all(root);
        save_ramp("old", 1);
        const auto before = listing();
        Cluster cluster(3);
        steps = 0;
        bool committed = false;
        cluster[culprit].files.before = [&](std::string_view call, const fs::path& path) {
          if (steps++ == step) throw StorageError("Injected.");
          committed |= call == "rename" && path.filename() == "manifest.json";
        };
        cluster[culprit].io.check_interrupt = [&] {
          if (steps++ == step) throw std::runtime_error("Injected.");
        };
        const std::string error = save_ramp(cluster, tag, 2);
        steps = std::max(steps, error.empty() ? 0 : step + 2);
        EXPECT_TRUE(error.empty() || mentions(error, {on(culprit), "Injected."})) << error;
        const bool saved = error.empty() || committed;
        ASSERT_EQ(latest(), saved ? 2 : 1) << step;
        ASSERT_TRUE(saved || listing() == before) << culprit << " at " << step;
      }
    }
  }
}

TEST_F(Ranks, AFullDiskIsNamed) {
  Cluster cluster(3);
  cluster[2].fault = [](auto&) { return Fault{.error = ENOSPC}; };
  EXPECT_TRUE(mentions(save_ramp(cluster, "one", 0), {on(2), "No space", "caf\xE9"}));
  EXPECT_TRUE(fs::is_empty(root));
}

TEST_F(Ranks, EachSyncsItsFilesAndTheirNamesBeforeTheCommit) {
  Cluster cluster(2);
  std::string calls;
  cluster[1].files.before = [&](std::string_view call, const fs::path&) {
    if (call != "kind_of") calls.append(call).append(" ");
    EXPECT_FALSE(fs::exists(root / "one" / "manifest.json"));
  };
  EXPECT_EQ(save_ramp(cluster, "one", 0), "");
  EXPECT_EQ(calls, "create sync sync_folder ");
}

TEST_F(Ranks, SharesThatDoNotFitAreRefused) {
  const auto refusal = [&](const std::function<void(Entries&, std::string&)>& spoil) {
    const std::string error = Cluster(3).run([&](Rank& rank) {
      Entries entries{shard_entry("a", kCount, rank.peers, 0)};
      std::string tag = "one";
      if (rank.peers.rank == 2) spoil(entries, tag);
      save(rank, tag, entries);
    });
    EXPECT_TRUE(!fs::exists(root) || fs::is_empty(root));
    return error;
  };
  EXPECT_TRUE(
      mentions(refusal([](Entries& all, auto&) { all.clear(); }), {"128 to 192 of a", "rank 2"}));
  EXPECT_TRUE(
      mentions(refusal([](Entries& all, auto&) { all[0].range.reset(); }), {"Both", "rank 2"}));
  EXPECT_TRUE(mentions(refusal([](Entries& all, auto&) { all[0].info.dtype = "I32"; }),
                       {"I32 [192] on rank 2"}));
  EXPECT_TRUE(mentions(refusal([](Entries& all, auto&) { all[0].info.shape = {2, 96}; }),
                       {"[2, 96] on rank 2"}));
  EXPECT_TRUE(mentions(refusal([](Entries& all, auto&) { all[0].range->end = 193; }),
                       {on(2), "128 to 193"}));
  EXPECT_TRUE(mentions(refusal([](auto&, std::string& tag) { tag = "two"; }), {on(2), "The tag"}));
  const Entries half{shard_entry("a", kCount, {0, 2}, 0)};
  EXPECT_THROW(Save(std::nullopt, half, {root, "one"}).run(), CheckpointError);
  EXPECT_THROW(write_safetensors(root / "file", half), CheckpointError);
}

TEST_F(Ranks, AFileThatRank0SeesShortIsNotCommitted) {
  Cluster cluster(3);
  cluster[1].files.before = [](std::string_view call, const fs::path& path) {
    if (call == "sync") fs::resize_file(path, 9);
  };
  EXPECT_TRUE(mentions(save_ramp(cluster, "one", 0), {"of rank 1", kShared}));
  EXPECT_TRUE(fs::is_empty(root));
}

TEST_F(Ranks, AFolderThatIsNotSharedIsFoundBeforeAnyDataIsWritten) {
  Cluster cluster(3);
  cluster[2].files.hides = [](auto&) { return true; };
  for (const size_t rank : {0, 1, 2}) {
    cluster[rank].files.before = [](auto, const fs::path& path) {
      EXPECT_NE(path.extension(), ".safetensors");
    };
  }
  EXPECT_TRUE(mentions(save_ramp(cluster, "one", 0), {on(2), kShared}));
  EXPECT_TRUE(fs::is_empty(root));

  Cluster lagging(3);
  int looks = 0;
  lagging[2].files.hides = [&](auto&) { return ++looks < 2; };
  EXPECT_EQ(save_ramp(lagging, "one", 0), "");
}

TEST_F(Ranks, ADeathAtAnyCallPassesThroughAndLeavesTheOldOrTheNew) {
  for (size_t culprit = 0; culprit < 2; ++culprit) {
    for (size_t call = 0; call < 6; ++call) {
      save_ramp("one", 1);
      const auto before = listing();
      Cluster cluster(2);  // a third rank's last report would race with the death
      cluster[culprit].dies_at = call;
      save_ramp(cluster, "one", 2);
      EXPECT_EQ(cluster[culprit].error, RankDied().what());
      EXPECT_EQ(latest(), call == 5 ? 2 : 1);  // the last call only tells of the commit
      EXPECT_TRUE(call == 5 || listing() == before) << culprit << " at " << call;

      Cluster opening(3);
      opening[culprit].dies_at = call % 5;
      open_ramp(opening, call == 5 ? 2 : 1);
      EXPECT_EQ(opening[culprit].error, RankDied().what());
    }
  }
}

TEST_F(Ranks, AStragglerDoesNotHarmTheNextSave) {
  Cluster cluster(2);
  cluster[0].dies_at = 4;  // when it would gather the records
  std::set<std::string> saved;
  cluster[1].files.before = [&](std::string_view call, const fs::path&) {
    if (call != "create") return;
    save_ramp("one", 2);  // waits for the lock, and gets the same serial
    saved = listing();
  };
  EXPECT_EQ(save_ramp(cluster, "one", 1), RankDied().what());
  EXPECT_EQ(latest(), 2);
  EXPECT_EQ(listing(), saved);
}

TEST_F(Ranks, WhatAKilledStragglerLeftDoesNotChangeTheOrder) {
  save_ramp("one", 1);
  save_ramp("two", 2);
  const fs::path stray = root / "one" / "weights-000003-000-rank1-77.safetensors";
  real_file_system().create(stray, 1);
  EXPECT_EQ(checkpoint_tags(root), (std::vector<std::string>{"two", "one"}));
  save_ramp("one", 3);
  EXPECT_EQ(latest(), 3);
  EXPECT_FALSE(fs::exists(stray));
}

TEST_F(Ranks, EachLinksItsOwnUnchangedFrozenFile) {
  Rig rig(64 * kMiB);
  Entries entries;
  for (const size_t rank : {0, 1, 2}) {
    entries.push_back({"a",
                       {"F32", {kCount}},
                       rig.weight(ramp(64, rank * 64)),
                       Part::kFrozen,
                       shard_of(kCount, rank, 3)});
  }
  for (const std::string tag : {"one", "two"}) {
    EXPECT_EQ(Cluster(3).run([&](Rank& rank) {
      const SaveResult result = save(rank, tag, {entries[rank.peers.rank]}, rig.engine());
      EXPECT_EQ(tag == "one" ? result.linked_bytes : result.written_bytes, 0);
    }),
              "");
  }
  EXPECT_EQ(latest(), 0);
}

TEST_F(Ranks, EachVerifiesOnlyItsShare) {
  save_ramp("one", 1);
  Cluster cluster(2);
  std::array<std::string, 2> opened;  // the rank that wrote each file
  for (const size_t rank : {0, 1}) {
    cluster[rank].files.before = [&, rank](std::string_view call, const fs::path& path) {
      if (call != "open" || path.extension() != ".safetensors") return;
      const std::string name = path.filename();
      opened.at(rank) += mentions(name, {"rank"}) ? name[name.find("rank") + 4] : '0';
    };
  }
  EXPECT_EQ(cluster.run([&](Rank& rank) { open_checkpoint(root, {.peers = rank.peers}, rank.io); }),
            "");
  EXPECT_EQ(opened, (std::array<std::string, 2>{"01", "2"}));
}

TEST_F(Ranks, DamageThatOneRankSeesCountsForAll) {
  save_ramp("one", 1);
  save_ramp("two", 2);
  for (size_t culprit = 0; culprit < 3; ++culprit) {
    for (const bool fall_back : {true, false}) {
      Cluster cluster(3);
      cluster[culprit].fault = [](const IoRequest& request) {
        const auto file = fs::read_symlink("/proc/self/fd/" + std::to_string(request.descriptor));
        return mentions(file, {"two/weights"}) ? Fault{.flip_bit = 9} : Fault{};
      };
      const std::string error = open_ramp(cluster, 1, {.fall_back = fall_back});
      EXPECT_TRUE(fall_back ? error.empty() : mentions(error, {on(culprit), "two/weights"}))
          << error;
      for (size_t rank = 0; rank < 3 && fall_back; ++rank) {
        ASSERT_EQ(cluster[rank].warnings.size(), 1);
        EXPECT_TRUE(
            mentions(cluster[rank].warnings[0], {on(culprit), "two/weights", "the older one"}));
      }
    }
  }
}

TEST_F(Ranks, AnyOtherFailureOfAnOpenIsNoReasonToFallBack) {
  save_ramp("one", 1);
  save_ramp("two", 2);
  for (size_t culprit = 0; culprit < 2; ++culprit) {
    Cluster blind(3);
    blind[culprit].files.hides = [](auto&) { return true; };
    EXPECT_TRUE(mentions(open_ramp(blind, 2), {on(culprit), kShared}));

    Cluster interrupted(3);
    interrupted[culprit].io.check_interrupt = [] { throw std::runtime_error("Ctrl-C"); };
    EXPECT_TRUE(mentions(open_ramp(interrupted, 2), {on(culprit), "Ctrl-C"}));
  }
  Cluster cluster(2);
  EXPECT_TRUE(mentions(open_ramp(cluster, 2, {.tag = "three"}), {"There is no checkpoint"}));
}

TEST_F(Ranks, AllMustOpenTheSameThing) {
  EXPECT_EQ(Cluster(2).run([&](Rank& rank) {
    EXPECT_FALSE(open_checkpoint(root, {.peers = rank.peers}, rank.io));
  }),
            "");
  save_ramp("one", 1);
  save_ramp("two", 2);
  const auto open = [&](const char* first, const char* second) {
    return Cluster(2).run([&](Rank& rank) {
      EXPECT_TRUE(open_checkpoint(root / (rank.peers.rank == 0 ? first : second),
                                  {.peers = rank.peers}, rank.io));
    });
  };
  EXPECT_EQ(open("one", "one"), "");
  EXPECT_TRUE(mentions(open("one", "two"), {on(1), kShared}));
}

TEST_F(Ranks, OneProcessReadsMoreFilesThanItMayOpen) {
  constexpr size_t kRanks = 40;
  constexpr size_t kTensors = 30;
  constexpr uint64_t kElements = 64 * kRanks;
  std::mutex one_writer;  // the ranks share this process's descriptors
  ASSERT_EQ(Cluster(kRanks).run([&](Rank& rank) {
    Entries entries;
    entries.reserve(kTensors);
    for (size_t i = 0; i < kTensors; ++i) {
      entries.push_back(shard_entry(std::to_string(i), kElements, rank.peers, i));
    }
    std::unique_lock lock(one_writer, std::defer_lock);
    rank.files.before = [&](std::string_view call, const fs::path& path) {
      if (path.extension() == ".safetensors" && call == "create" && !lock) lock.lock();
      if (call == "sync_folder" && lock) lock.unlock();
    };
    Save(std::nullopt, entries,
         {.folder = root, .tag = "one", .file_bytes = 1, .peers = rank.peers}, rank.io)
        .run();
  }),
            "");

  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit low{std::min<rlim_t>(1024, usual.rlim_max), usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
  const Defer restore([&] { setrlimit(RLIMIT_NOFILE, &usual); });
  Cluster alone(1);
  Checkpoint checkpoint = open_checkpoint(root, {}, alone[0].io).value();
  EXPECT_GT(checkpoint.manifest().files.size(), 1024);
  for (size_t i = 0; i < kTensors; ++i) {
    EXPECT_EQ(read_shard(checkpoint, std::to_string(i), {0, kElements}), ramp(kElements, i));
  }
}

}  // namespace
}  // namespace overspill
