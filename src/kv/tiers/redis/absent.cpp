// Takes the place of this folder's other sources in a build without hiredis or OpenSSL.

#include "base/error.h"
#include "kv/tiers/redis/pool.h"

namespace headrace {

SharedTier pool_at(const PoolAddress& /*address*/) {
  throw InputError(
      "--kv-pool: this build of Headrace has no client for Valkey or Redis\n"
      "  Install libhiredis-dev and libssl-dev, and build it again.");
}

}  // namespace headrace
