#include <gtest/gtest.h>

#include <cerrno>

#include "overspill/error.h"
#include "overspill/file.h"
#include "support/errors.h"
#include "support/limits.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

TEST(Scratch, IsRefusedWhereAFileNeedsItsName) {
  const TempFolder folder;
  with_refusals({{SYS_ftruncate, ENOENT}}, [&] {
    EXPECT_TRUE(fails_with([&] { File::scratch(folder.path()); }, {"under WSL"}));
  });
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace overspill
