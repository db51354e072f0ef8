#pragma once

#include <utility>

namespace overspill {

// Runs an action, which must not throw, at the end of its scope.
template <typename Action>
class Defer {
 public:
  explicit Defer(Action action) : action_(std::move(action)) {}
  Defer(const Defer&) = delete;
  Defer& operator=(const Defer&) = delete;
  ~Defer() { action_(); }

 private:
  Action action_;
};

}  // namespace overspill
