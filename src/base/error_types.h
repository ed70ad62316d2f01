#pragma once

#include <stdexcept>

// Apart from error.h, so that nvcc need not read fmt.
namespace headrace {

// A failure while running: a full disk, a broken invariant. The command exits with status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A failure that may not happen again, so a restart is worth trying. The status is 1 too.
class TransientError : public Error {
 public:
  using Error::Error;
};

// A collective failed, as it does when another rank has ended or has not joined it in time.
class RankError : public TransientError {
 public:
  using TransientError::TransientError;
};

// What a kernel's launch reports. The device adds which card it was, and what to do.
class DeviceError : public Error {
 public:
  using Error::Error;
};

// The user has asked the work to stop, and it has. It is no failure.
class Stopped : public std::exception {
 public:
  const char* what() const noexcept override { return "stopped"; }
};

// Something the user can mend: a bad file, option or budget. The command exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

// A row that a table does not have. Python's loops and PyTorch's users expect this kind.
class IndexError : public InputError {
 public:
  using InputError::InputError;
};

}  // namespace headrace
