#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kv/tiers/redis/pool.h"

namespace headrace {

// A blocking connection, on which commands are pipelined. hiredis speaks the protocol. The socket
// and TLS are ours, as Debian 12's hiredis has no TLS.
//
// No call waits for the server longer than kTimeoutSeconds at a time. Each throws TransientError if
// the connection fails, which can then only be destroyed. For one thread, which must block SIGPIPE.
class PoolConnection {
 public:
  static constexpr int kTimeoutSeconds = 2;

  struct Reply {
    bool is_error = false;
    int64_t integer = 0;
    std::string_view text;  // Until the next reply is read.
  };

  // Throws InputError only for what the address gets wrong, such as a password or a certificate.
  explicit PoolConnection(const PoolAddress& address);
  ~PoolConnection();
  PoolConnection(const PoolConnection&) = delete;
  PoolConnection& operator=(const PoolConnection&) = delete;

  // Commands are sent, at the latest, when a reply is read.
  void send(const std::vector<std::string_view>& words);
  Reply receive();

 private:
  struct Parts;

  void connect(const PoolAddress& address);
  void start_tls(const PoolAddress& address);
  void greet(const PoolAddress& address);
  void write(std::string_view bytes);
  [[noreturn]] void fail_to(const char* action) const;

  std::unique_ptr<Parts> parts_;
  std::string unsent_;
};

}  // namespace headrace
