#pragma once

#include <string>

#include "kv/tier.h"

namespace headrace {

// A Valkey or Redis server.
struct PoolAddress {
  std::string host;
  int port = 0;
  std::string user;  // These may be empty, as may the files.
  std::string password;
  int database = 0;
  bool uses_tls = false;
  std::string authorities_file;  // By default, the system's.
  std::string certificate_file;  // Of this client.
  std::string key_file;
};

// Throws InputError in a build without hiredis or OpenSSL.
SharedTier pool_at(const PoolAddress& address);

}  // namespace headrace
