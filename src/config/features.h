// Keys for features that Overspill lacks, which do no harm while they are off.
#pragma once

#include "config/keys.h"
#include "config/setting.h"

namespace overspill {

// `key` is kMissing or kLossy.
bool is_switched_on(const ConfigValue& value, const Key& key);
void refuse_if_switched_on(const Setting& setting, const Key& key);

}  // namespace overspill
