// For the sanitizers, which bring their own pthread functions. A seed then fixes the workload, but
// not the order of the threads.
#include "simulator/threads.h"

namespace overspill::simulator {

void schedule_threads(uint64_t /*seed*/) {}

}  // namespace overspill::simulator
