#include "run/watch.h"

#include "base/sizes.h"
#include "support/basics.h"

namespace headrace {
namespace {

// A healthy run, whose every signal wavers by a tenth.
class WatchTest : public testing::Test {
 protected:
  std::string step(const std::function<void(Vitals&)>& change = [](Vitals&) {}) {
    const auto about = [&](double value) {
      return value * static_cast<double>(dice_.between(90, 110)) / 100;
    };
    Vitals vitals{.step = ++step_,
                  .steps_left = 1000,
                  .tokens = 4096,
                  .seconds = about(10),
                  .wait_seconds = about(0.2),
                  .loss = about(2),
                  .gradient_norm = about(1),
                  .used = {about(80), 0},
                  .scratch = {4 * kGiB, about(3)},
                  .free_bytes = 100 * kGiB,
                  .needed_bytes = 10 * kGiB};
    change(vitals);
    std::string text;
    for (const Alarm& alarm : watch_.check(vitals)) text += alarm.signal + ": " + alarm.text + "\n";
    return text;
  }

  // After a quiet stretch.
  void expect_alarm(const std::string& pattern, const std::function<void(Vitals&)>& change) {
    for (int i = 0; i < 60; ++i) ASSERT_EQ(step(), "");
    EXPECT_THAT(step(change), testing::ContainsRegex(pattern));
  }

 private:
  Dice dice_{0};
  Watch watch_;
  int64_t step_ = 0;
};

TEST_F(WatchTest, TheOtherSignalsNameTheCauseOfASlowStep) {
  expect_alarm("^step_time: took 30.0 s.*another process takes the cores",
               [](Vitals& v) { v.seconds = 30; });
  expect_alarm("^step_time.*heat", [](Vitals& v) { v.seconds = 30, v.used = {240, 0}; });
  expect_alarm("^step_time.*swapped",
               [](Vitals& v) { v.seconds = 30, v.used.major_faults = 9000; });
  expect_alarm("^step_time.*transfers\ndisk_latency.*write cache", [](Vitals& v) {
    v.seconds = 30, v.wait_seconds = 20, v.scratch.service_seconds = 29;
  });
}

TEST_F(WatchTest, ALossSpikeAfterASteepStepIsInstabilityAndElseTheData) {
  expect_alarm("^loss.*examples", [](Vitals& v) { v.loss = 9; });
  expect_alarm("^grad_norm", [](Vitals& v) { v.gradient_norm = 40; });
  for (int i = 0; i < 9; ++i) step([](Vitals& v) { v.gradient_norm = 4; });
  EXPECT_THAT(step([](Vitals& v) { v.loss = 9; }), testing::HasSubstr("lower --lr"));
}

TEST_F(WatchTest, ADiskThatIsFillingIsNamedBeforeItIsFullAndOnlyOnce) {
  std::string said;
  for (int i = 0; i < 40; ++i) said += step([&](Vitals& v) { v.free_bytes -= i * kGiB; });
  EXPECT_THAT(said,
              testing::MatchesRegex("free_space[^\n]*too little will be in 82 steps[^\n]*\n"));
}

TEST_F(WatchTest, SavesAndShortStepsAreNoCauseForAlarm) {
  for (int i = 0; i < 20; ++i) step();
  EXPECT_EQ(step([](Vitals& v) { v.seconds = 30, v.saving = true; }), "");
  EXPECT_EQ(step([](Vitals& v) { v.tokens = 50, v.seconds = 3, v.loss = 9; }), "");
}

}  // namespace
}  // namespace headrace
