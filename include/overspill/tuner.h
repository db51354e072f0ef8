// Searches for the back end, block size, depth and threads at which the drives serve training best.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "overspill/drive_trial.h"

namespace overspill {

struct TunerOptions {
  DriveTrialOptions trial;  // a back end other than kAuto is the only one tried
  Seconds time{45};         // in all; a slow drive may overrun it by one trial
};

struct TunerRow {
  IoBackend io;
  IoTuning tuning;
  std::vector<double> reads;  // bytes a second, in each trial
  std::vector<double> updates;

  // Medians.
  [[nodiscard]] double read_bytes_per_second() const;
  [[nodiscard]] double update_bytes_per_second() const;
  [[nodiscard]] double step_bytes_per_second() const;  // of both, mixed as in a step of AdamW
};

struct TunerResult {
  std::vector<TunerRow> rows;  // the first has the defaults
  size_t best = 0;             // the defaults, unless another beats them by more than the noise
  uint64_t size_bytes = 0;
  uint64_t written_bytes = 0;
  std::vector<std::string> notes;
  bool complete = true;  // false if the time ran out
};

// Throws ConfigError for a back end that does not work, and StorageError for a drive that fails.
TunerResult tune(const TunerOptions& options);

// The search alone. `measure` adds one trial of the given length to a row.
using Measure = std::function<void(TunerRow& row, Seconds time)>;
TunerResult search_settings(const std::vector<IoBackend>& backends, Seconds time,
                            const Measure& measure);

}  // namespace overspill
