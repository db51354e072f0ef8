// The one function for which the binaries would need GCC 12's libstdc++, which RHEL 9 and many
// conda environments lack. GCC 12 gave it a new symbol version, and it is only this call.
#include <pthread.h>

#include <condition_variable>
#include <mutex>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 12
void std::condition_variable::wait(std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
#endif
