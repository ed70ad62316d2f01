// Whole runs on a disk that fails. Each must end in the unbroken run's bits or in an error, and
// after an error the same command must reach those bits.

#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <deque>

#include "run/power_cut.h"
#include "run/system_calls.h"
#include "support/tiny_model.h"
#include "train/training_run.h"

namespace headrace {
namespace {

using Call = SystemCall::Kind;

// Large enough that the smallest budget puts most of it on disk.
constexpr const char* kStreamedConfig =
    R"({"model_type": "llama", "vocab_size": 301, "hidden_size": 96, "intermediate_size": 300,
        "num_hidden_layers": 10, "num_attention_heads": 3, "tie_word_embeddings": true})";

class TinyJob {
 public:
  explicit TinyJob(const char* config, bool streamed) : config_(config), streamed_(streamed) {
    make_tiny_model(config, source_);
    const TempFolder out;
    run(out.path());
    expected_ = result_in(out.path());
  }

  // Returns the events of one kind.
  std::vector<Json> run(const std::filesystem::path& out, const std::string& kind = "") const {
    TrainingOptions options{{{.model = source_.path(), .make_disk = make_thread_backend}, out}};
    options.micro_batch_tokens = 128;
    options.steps = streamed_ ? 3 : 4;
    options.batch_tokens = 24;
    options.learning_rate = 1e-2;
    options.save_every = 1;
    std::vector<Json> events;
    const auto attempt = [&] {
      TrainingRun run(options);
      for (const Example& example : random_batch(0, 8)) run.train_data().append(example);
      run.run({{"config.json", config_}}, [&](const std::string& text) {
        const Json event = Json::parse(text);
        if (event["event"] == kind) events.push_back(event);
        if (event["event"] == "save") ++saves;
        return false;
      });
    };
    if (streamed_) {
      options.ram_bytes = 1;
      try {
        attempt();
        return events;
      } catch (const InputError& refusal) {
        const std::string text = refusal.what();
        if (!text.ends_with("MiB.")) throw;
        options.ram_bytes = std::stoll(text.substr(text.rfind(' '))) * kMiB;
      }
    }
    attempt();
    return events;
  }

  bool has_ended_right(const std::filesystem::path& out) const {
    return result_in(out) == expected_;
  }

  mutable std::atomic<int> saves = 0;

 private:
  static std::string result_in(const std::filesystem::path& out) {
    return contents_of(out / "model" / "model.safetensors") +
           contents_of(out / "model" / "config.json");
  }

  std::string config_;
  bool streamed_;
  TempFolder source_;
  std::string expected_;
};

// Nothing here outlasts the test, so flushing would only take time.
int64_t without_flush(const SystemCall& call) {
  return call.kind == Call::kSync ? 0 : call.perform();
}

struct Fault {
  const char* name;
  Call kind;
  int64_t (*strike)(SystemCall);
  bool lasts = false;
};

int64_t no_space(SystemCall /*call*/) { return -ENOSPC; }
int64_t io_error(SystemCall /*call*/) { return -EIO; }
int64_t early_end(SystemCall /*call*/) { return 0; }
int64_t lost(SystemCall call) { return call.bytes; }

int64_t flip_on_read(SystemCall call) {
  const int64_t result = call.perform();
  call.data[result / 5] ^= std::byte{1};
  return result;
}

int64_t flip_on_write(SystemCall call) {
  const Region copy = map_host_memory(call.bytes);
  std::memcpy(copy.get(), call.data, call.bytes);
  call.data = copy.get();
  call.data[call.bytes / 5] ^= std::byte{1};
  return call.perform();
}

constexpr std::array kFaults = {
    Fault{"FullOnWrite", Call::kWrite, no_space, true},
    Fault{"FullOnReserve", Call::kReserve, no_space, true},
    Fault{"FullOnFlush", Call::kSync, no_space, true},
    Fault{"ErrorOnRead", Call::kRead, io_error},
    Fault{"ErrorOnWrite", Call::kWrite, io_error},
    Fault{"ErrorOnFlush", Call::kSync, io_error},
    Fault{"EarlyEnd", Call::kRead, early_end},
    Fault{"LostWrite", Call::kWrite, lost},
    Fault{"FlipOnRead", Call::kRead, flip_on_read},
    Fault{"FlipOnWrite", Call::kWrite, flip_on_write},
};

// The kind of file that a call is on. Faults go to each kind in turn, however rare its calls.
std::string file_kind(int descriptor) {
  const std::filesystem::path path =
      std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor));
  const bool direct = (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0;
  if (is_directory(path)) return "folder";
  const std::string name =
      path.string().ends_with("(deleted)") ? "scratch" : path.filename().string();
  return direct ? name + ", direct" : name;
}

class RunFaults : public testing::TestWithParam<Fault> {
 protected:
  static const TinyJob& job() {
    static const TinyJob job(kStreamedConfig, true);
    return job;
  }
};

INSTANTIATE_TEST_SUITE_P(Disk, RunFaults, testing::ValuesIn(kFaults),
                         [](const auto& fault) { return fault.param.name; });

TEST_P(RunFaults, NeverGiveAWrongResult) {
  const Fault& fault = GetParam();
  std::map<std::string, int64_t> calls;
  job();
  {
    const TempFolder out;
    const SystemCallHook count([&](const SystemCall& call) {
      if (call.kind == fault.kind) ++calls[file_kind(call.descriptor)];
      return without_flush(call);
    });
    ASSERT_GT(job().run(out.path(), "plan").at(0)["plan"]["disk_bytes"], kMiB);
  }
  const char* rounds = std::getenv("HEADRACE_FAULT_ROUNDS");
  Dice dice(0);
  int errors = 0;
  for (int round = 0; round < (rounds != nullptr ? std::stoi(rounds) : 1); ++round) {
    for (const auto& [file, count] : calls) {
      const TempFolder out;
      int64_t left = dice.between(1, count);
      SCOPED_TRACE(fmt::format("call {} on {}", left, file));
      const int saves = job().saves;
      try {
        const SystemCallHook hook([&, &file = file](const SystemCall& call) {
          if (call.kind != fault.kind) return without_flush(call);
          const bool strikes =
              left > 0 ? file_kind(call.descriptor) == file && --left == 0 : fault.lasts;
          return strikes ? fault.strike(call) : without_flush(call);
        });
        job().run(out.path());
      } catch (const Error& error) {
        ++errors;
        const SystemCallHook hook(without_flush);
        const bool transient = dynamic_cast<const TransientError*>(&error) != nullptr;
        EXPECT_FALSE(fault.lasts && transient) << error.what();
        const bool goes_on = job().saves > saves && !exists(out.path() / "model");
        const size_t resumes = job().run(out.path(), "resume").size();
        EXPECT_TRUE(resumes == 1 || !goes_on) << error.what();
      }
      EXPECT_TRUE(job().has_ended_right(out.path()));
    }
  }
  EXPECT_GT(errors, 0);
}

TEST(Resume, OneFailedReadDoesNotCondemnACheckpoint) {
  const TinyJob job(kTinyConfigs[2], false);
  const TempFolder out;
  job.run(out.path());
  remove_all(out.path() / "model");
  bool struck = false;
  const SystemCallHook hook([&](const SystemCall& call) {
    const bool strikes = call.kind == Call::kRead &&
                         file_kind(call.descriptor).starts_with("tensors.bin") &&
                         !std::exchange(struck, true);
    return strikes ? io_error(call) : without_flush(call);
  });
  EXPECT_EQ(job.run(out.path(), "resume").at(0)["step"], 4);
  EXPECT_TRUE(struck);
  EXPECT_TRUE(job.has_ended_right(out.path()));
}

TEST(ShortTransfers, AreTakenUpWhereTheyEnded) {
  const TinyJob job(kStreamedConfig, true);
  const TempFolder out;
  Dice dice(0);
  const SystemCallHook hook([&](SystemCall call) {
    const int64_t unit = file_kind(call.descriptor).ends_with("direct") ? kDiskPageBytes : 1;
    if (call.kind <= Call::kWrite) call.bytes = unit * dice.between(1, call.bytes / unit);
    return without_flush(call);
  });
  job.run(out.path());
  EXPECT_TRUE(job.has_ended_right(out.path()));
}

TEST(PowerCut, AtAnyFlushLeavesEveryReportedCheckpointWholeAndResumesToTheSameBits) {
  const TinyJob job(kTinyConfigs[2], false);
  const TempFolder out;
  PowerCut disk(out.path());
  std::deque<TempFolder> remains;
  std::vector<int> reported;
  job.saves = 0;
  const auto cut = [&] {
    for (const bool names_survive : {false, true}) {
      disk.copy_remains(remains.emplace_back().path(), names_survive);
      reported.push_back(job.saves);
    }
  };
  {
    const SystemCallHook hook([&](const SystemCall& call) {
      if (call.kind == Call::kSync) {
        cut();
        disk.note_flush(call.descriptor);
      }
      return without_flush(call);
    });
    job.run(out.path());
  }
  cut();
  EXPECT_TRUE(job.has_ended_right(remains[remains.size() - 2].path()));

  const SystemCallHook hook(without_flush);
  for (size_t i = 0; i < remains.size(); ++i) {
    SCOPED_TRACE(fmt::format("before flush {}", i / 2));
    const std::filesystem::path& path = remains[i].path();
    const std::vector<std::filesystem::path> kept = list_checkpoints(path / "checkpoints");
    EXPECT_GE(kept.empty() ? 0 : Checkpoint(kept[0]).step(), reported[i]);
    EXPECT_THAT(job.run(path, "warning"), testing::IsEmpty());
    EXPECT_TRUE(job.has_ended_right(path));
    EXPECT_EQ(std::ranges::count(contents_of(path / "metrics.jsonl"), '\n'), 4);
  }
}

}  // namespace
}  // namespace headrace
