#include "kv/tiers/redis/pool_connection.h"

#include <hiredis/hiredis.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/sizes.h"
#include "io/file.h"

namespace headrace {

namespace {

constexpr size_t kBufferBytes = 256 * kKiB;

template <class T, auto kFree>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(kFree), kFree>>;

// Whether an error says that this client may never use the server as its address has it. Any other
// is the server's own state, such as MISCONF, LOADING or a full list of clients, and may pass.
bool blames_the_address(std::string_view error) {
  constexpr std::array kStarts = {"NOAUTH",
                                  "WRONGPASS",
                                  "NOPERM",
                                  "DENIED",
                                  "ERR AUTH",
                                  "ERR Client sent AUTH",
                                  "ERR invalid password",
                                  "ERR DB index",
                                  "ERR SELECT",
                                  "ERR unknown command",
                                  "ERR wrong number of arguments"};
  return std::ranges::any_of(kStarts, [&](const char* start) { return error.starts_with(start); });
}

std::string tls_cause() {
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) return describe_errno(ERR_GET_REASON(code));
  const char* reason = ERR_reason_error_string(code);
  return reason != nullptr ? reason : "";
}

}  // namespace

struct PoolConnection::Parts {
  Parts() = default;
  ~Parts() { close(socket); }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  int socket = -1;
  Owned<SSL, SSL_free> tls;
  Owned<redisReader, redisReaderFree> reader{redisReaderCreate()};
  Owned<redisReply, freeReplyObject> reply;
  std::array<char, kBufferBytes> received;
};

PoolConnection::PoolConnection(const PoolAddress& address) : parts_(std::make_unique<Parts>()) {
  // Otherwise it frees and allocates its buffer for each layer of each block.
  parts_->reader->maxbuf = 0;
  connect(address);
  if (address.uses_tls) start_tls(address);
  greet(address);
}

PoolConnection::~PoolConnection() = default;

void PoolConnection::fail_to(const char* action) const {
  const int code = errno;
  std::string cause = parts_->tls ? tls_cause() : "";
  // The server turns a client's certificate down after the handshake.
  if (cause.find("alert") != std::string::npos && !cause.ends_with("internal error")) {
    refuse("the server refuses TLS: {}", cause);
  }
  if (code == EAGAIN || code == EINPROGRESS) {
    cause = fmt::format("no answer in {} s", kTimeoutSeconds);
  }
  if (cause.empty()) {
    cause = code == 0 ? "the server has closed the connection" : describe_errno(code);
  }
  throw TransientError(fmt::format("cannot {}: {}", action, cause));
}

void PoolConnection::connect(const PoolAddress& address) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int code = getaddrinfo(address.host.c_str(), port.c_str(), &wanted, &first)) {
    throw TransientError(fmt::format("cannot find the host: {}", gai_strerror(code)));
  }
  const Owned<addrinfo, freeaddrinfo> found(first);
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    close(parts_->socket);
    const int socket = parts_->socket = ::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const timeval timeout{kTimeoutSeconds, 0};
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    if (::connect(socket, each->ai_addr, each->ai_addrlen) == 0) return;
  }
  fail_to("connect");
}

void PoolConnection::start_tls(const PoolAddress& address) {
  const Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_client_method()));
  const auto load = [](const std::string& file, int result) {
    if (result != 1) refuse("{}: {}", file, tls_cause());
  };
  if (const std::string& file = address.authorities_file; !file.empty()) {
    load(file, SSL_CTX_load_verify_locations(context.get(), file.c_str(), nullptr));
  } else {
    SSL_CTX_set_default_verify_paths(context.get());
  }
  if (const std::string& file = address.certificate_file; !file.empty()) {
    const std::string& key = address.key_file.empty() ? file : address.key_file;
    load(file, SSL_CTX_use_certificate_chain_file(context.get(), file.c_str()));
    load(key, SSL_CTX_use_PrivateKey_file(context.get(), key.c_str(), SSL_FILETYPE_PEM));
  }
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  parts_->tls.reset(SSL_new(context.get()));
  SSL* tls = parts_->tls.get();
  SSL_set_fd(tls, parts_->socket);
  const char* host = address.host.c_str();
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls), host) != 1) {
    SSL_set_tlsext_host_name(tls, host);
    if (SSL_set1_host(tls, host) != 1) refuse("no certificate can be checked against this host");
  }
  errno = 0;
  if (SSL_connect(tls) == 1) return;
  if (const long verdict = SSL_get_verify_result(tls); verdict != X509_V_OK) {
    refuse("its certificate is not trusted: {}\n  ?ssl_ca_certs=FILE names another authority.",
           X509_verify_cert_error_string(verdict));
  }
  fail_to("start TLS");
}

void PoolConnection::greet(const PoolAddress& address) {
  const auto ask = [&](const std::vector<std::string_view>& words) {
    send(words);
    const Reply reply = receive();
    if (!reply.is_error) return;
    // A server that lacks a command repeats its arguments, and one may be the password.
    const std::string text = fmt::format("the server answers \"{}\"",
                                         reply.text.substr(0, reply.text.find(", with args")));
    if (blames_the_address(reply.text)) throw InputError(text);
    throw TransientError(text);
  };
  if (!address.user.empty()) {
    ask({"AUTH", address.user, address.password});
  } else if (!address.password.empty()) {
    ask({"AUTH", address.password});
  }
  if (address.database != 0) ask({"SELECT", std::to_string(address.database)});
  ask({"PING"});
}

void PoolConnection::send(const std::vector<std::string_view>& words) {
  std::vector<const char*> starts;
  std::vector<size_t> sizes;
  for (const std::string_view word : words) {
    starts.push_back(word.data());
    sizes.push_back(word.size());
  }
  char* text = nullptr;
  const auto size =
      redisFormatCommandArgv(&text, static_cast<int>(words.size()), starts.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  const Owned<char, redisFreeCommand> owned(text);
  const std::string_view command(text, size);
  if (unsent_.size() + command.size() < kBufferBytes) {
    unsent_ += command;
    return;
  }
  write(std::exchange(unsent_, {}));
  write(command);
}

void PoolConnection::write(std::string_view bytes) {
  while (!bytes.empty()) {
    errno = 0;
    const int size = static_cast<int>(std::min<size_t>(bytes.size(), kGiB));
    const ssize_t sent = parts_->tls ? SSL_write(parts_->tls.get(), bytes.data(), size)
                                     : ::write(parts_->socket, bytes.data(), size);
    if (sent <= 0 && errno != EINTR) fail_to("send");
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

PoolConnection::Reply PoolConnection::receive() {
  write(std::exchange(unsent_, {}));
  redisReader* reader = parts_->reader.get();
  void* next = nullptr;
  while (redisReaderGetReply(reader, &next) == REDIS_OK && next == nullptr) {
    errno = 0;
    char* data = parts_->received.data();
    const ssize_t size = parts_->tls ? SSL_read(parts_->tls.get(), data, kBufferBytes)
                                     : read(parts_->socket, data, kBufferBytes);
    if (size <= 0 && errno != EINTR) fail_to("read");
    if (size > 0) redisReaderFeed(reader, data, size);
  }
  if (next == nullptr) refuse("this is no Valkey or Redis server: {}", reader->errstr);
  parts_->reply.reset(static_cast<redisReply*>(next));
  const redisReply& reply = *parts_->reply;
  return {reply.type == REDIS_REPLY_ERROR, reply.integer, {reply.str, reply.len}};
}

}  // namespace headrace
