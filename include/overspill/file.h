// An open file. overspill/io_queue.h moves its bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace overspill {

// Direct I/O needs addresses, offsets and lengths that are multiples of this.
inline constexpr uint64_t kIoAlignment = 4096;

// An open file, with a second descriptor for O_DIRECT where the file system has it.
// Every method is thread-safe. Failures throw StorageError with the path, the cause and the cure.
class File {
 public:
  enum class Mode : uint8_t { kRead, kReadWrite };  // kReadWrite creates a missing file

  static File open(const std::filesystem::path& path, Mode mode);

  // A file with no name in `folder`, which must exist. No other job can find it, and the kernel
  // frees it when the process ends, however it ends.
  static File scratch(const std::filesystem::path& folder);

  // Takes over the descriptors. `direct` is -1 if there is no direct I/O.
  File(std::string name, int buffered, int direct);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // For messages: the path, or "a scratch file in FOLDER".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int buffered_descriptor() const { return buffered_; }
  [[nodiscard]] int direct_descriptor() const { return direct_; }  // -1 without direct I/O
  [[nodiscard]] bool direct() const { return direct_ >= 0; }

  [[nodiscard]] uint64_t size_bytes() const;
  [[nodiscard]] uint64_t free_bytes() const;  // on its file system, for this user; 2^56 if unknown
  [[nodiscard]] uint64_t device_id() const;   // equal for files on one file system
  [[nodiscard]] bool in_memory() const;       // on tmpfs or ramfs

  // Grows the file to `size_bytes`, with real blocks where the file system can promise them.
  // Never shrinks it. A failure restores the old size, so do not write past the end meanwhile.
  void allocate(uint64_t size_bytes) const;

  // Returns once all that was written is on the drive, and drops it from the page cache.
  void flush() const;

 private:
  std::string name_;
  int buffered_;
  int direct_;
};

}  // namespace overspill
