// Ranks that Open MPI's mpirun started. Its library is loaded only then, so the program builds
// and runs without it.
#pragma once

#include <optional>

#include "dlio/team.h"

namespace overspill::dlio {

// Throws ConfigError under any other launcher of several processes: each would act as a whole job.
bool started_by_mpirun();

// Once in a process. Rank 0 returns its result, or throws the error of any rank; the others return
// nothing either way, because mpirun would kill rank 0 before it had spoken if they failed.
// If a rank dies, mpirun ends the rest.
std::optional<Json> run_as_mpi_rank(const RankWork& work);

}  // namespace overspill::dlio
