#pragma once

#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "kv/tiers/redis/pool.h"

namespace headrace {

// A real redis-server on loopback, for as long as this lives.
class RedisServer {
 public:
  RedisServer() {
    sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const plain = reinterpret_cast<sockaddr*>(&place);
    socklen_t size = sizeof place;
    const int finder = socket(AF_INET, SOCK_STREAM, 0);
    HEADRACE_CHECK(bind(finder, plain, size) == 0 && getsockname(finder, plain, &size) == 0,
                   "no port is free");
    close(finder);
    address_.port = ntohs(place.sin_port);

    std::string command = fmt::format(
        "exec redis-server --bind 127.0.0.1 --port {} --save '' >/dev/null", address_.port);
    std::string shell = "sh";
    std::string flag = "-c";
    const std::array<char*, 4> words{shell.data(), flag.data(), command.data(), nullptr};
    HEADRACE_CHECK(posix_spawnp(&process_, "sh", nullptr, nullptr, words.data(), environ) == 0,
                   "no shell");
    for (bool answers = false; !answers; usleep(5000)) {
      HEADRACE_CHECK(waitpid(process_, nullptr, WNOHANG) == 0, "redis-server did not start");
      const int client = socket(AF_INET, SOCK_STREAM, 0);
      answers = connect(client, plain, size) == 0;
      close(client);
    }
  }
  ~RedisServer() {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  RedisServer(const RedisServer&) = delete;
  RedisServer& operator=(const RedisServer&) = delete;

  const PoolAddress& address() const { return address_; }

 private:
  PoolAddress address_{"127.0.0.1"};
  pid_t process_ = 0;
};

}  // namespace headrace
