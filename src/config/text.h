// Text as editors save it and as people type it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/text.h"

namespace overspill {

// U+FFFD, which stands for bytes that could not be decoded.
inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// A file's bytes, but at most one more than `most_bytes`. It may be a pipe. Throws ConfigError:
// `WHAT "FILE": CAUSE. CURE`.
std::string read_small_file(const std::filesystem::path& file, size_t most_bytes,
                            std::string_view what, std::string_view cure);

// UTF-8 or UTF-16, with or without a byte-order mark, to valid UTF-8 with "\n" line ends. A comment
// in a legacy encoding does no harm, so undecodable bytes are replaced and not refused.
std::string decode(std::string_view bytes);
std::string valid_utf8(std::string_view bytes);

// Trimmed, in lower case and with "_" for "-": the form in which names are compared.
std::string folded(std::string_view text);

// Short, on one line and valid UTF-8, for messages.
std::string excerpt(std::string_view text);

// `words` are separated by spaces.
bool has_word(std::string_view words, std::string_view word);

}  // namespace overspill
