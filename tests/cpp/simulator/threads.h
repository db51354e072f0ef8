#pragma once

#include <cstdint>
#include <string_view>

namespace overspill::simulator {

// Call it once, before any thread starts. In fibers.cc the seed then decides every switch between
// threads, and a hang calls `fail`. real_threads.cc leaves both to the system.
void schedule_threads(uint64_t seed);

// Ends the process: the product has done wrong.
[[noreturn]] void fail(std::string_view what);

}  // namespace overspill::simulator
