// For tests of what an error says.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/error.h"

namespace overspill {

inline testing::AssertionResult mentions(const std::string& text,
                                         const std::vector<std::string_view>& parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "no `" << part << "` in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

// Passes if `action` throws an E whose message has all of `parts`.
template <typename E = StorageError>
testing::AssertionResult fails_with(const std::function<void()>& action,
                                    const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const E& error) {
    return mentions(error.what(), {parts.begin(), parts.end()});
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace overspill
