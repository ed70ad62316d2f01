#include "base/limits.h"

#include <map>

#include "support/basics.h"

namespace headrace {
namespace {

// `files` are under /sys/fs/cgroup.
void write_cgroups(const TempFolder& root, const std::string& membership,
                   const std::map<std::string, std::string>& files) {
  create_directories(root.path() / "proc/self");
  root.write("proc/self/cgroup", membership);
  for (const auto& [name, text] : files) {
    create_directories((root.path() / "sys/fs/cgroup" / name).parent_path());
    root.write("sys/fs/cgroup/" + name, text + "\n");
  }
}

TEST(Limits, TheTightestOfCgroupV2AndItsAncestorsCounts) {
  const TempFolder root;
  write_cgroups(root, "0::/jobs/a:b\n",
                {{"jobs/memory.max", "9000"},
                 {"jobs/memory.current", "3000"},
                 {"jobs/memory.stat", "anon 1000\ninactive_file 1500\nactive_file 500"},
                 {"jobs/cpu.max", "250000 100000"},
                 {"jobs/a:b/memory.max", "max"},
                 {"jobs/a:b/memory.high", "max"},
                 {"jobs/a:b/cpu.max", "max 100000"},
                 {"jobs/other/memory.max", "1"}});
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, 8000);
  EXPECT_EQ(cgroup_cores(root.path()), 3);

  root.write("sys/fs/cgroup/jobs/a:b/memory.high", "5000\n");
  root.write("sys/fs/cgroup/jobs/a:b/memory.current", "700\n");
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, 4300);
  EXPECT_EQ(cgroup_headroom(root.path()).limit, "the cgroup's memory.high");
  root.write("sys/fs/cgroup/jobs/a:b/memory.current", "5100\n");
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, 0);
}

TEST(Limits, CgroupV1IsReadWithControllersThatShareAMount) {
  const TempFolder root;
  write_cgroups(root, "5:cpuset:/set\n4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/\n",
                {{"memory/job/memory.limit_in_bytes", "6000"},
                 {"memory/job/memory.usage_in_bytes", "2000"},
                 {"memory/job/memory.stat", "active_file 1\ntotal_active_file 500"},
                 {"memory/job/step/memory.limit_in_bytes", "9223372036854771712"},
                 {"cpu/job/cpu.cfs_quota_us", "100000"},
                 {"cpu/job/cpu.cfs_period_us", "50000"},
                 {"cpu/job/step/cpu.cfs_quota_us", "-1"},
                 {"cpu/job/step/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, 4500);
  EXPECT_EQ(cgroup_cores(root.path()), 2);
}

TEST(Limits, AContainerSeesItsOwnGroupAsTheRoot) {
  const TempFolder root;
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, INT64_MAX);
  EXPECT_EQ(cgroup_cores(root.path()), INT64_MAX);
  write_cgroups(root, "4:memory:/docker/1f\n3:cpuacct,cpu:/docker/1f\n",
                {{"memory/memory.limit_in_bytes", "6000"},
                 {"cpu/cpu.cfs_quota_us", "50000"},
                 {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(cgroup_headroom(root.path()).bytes, 6000);
  EXPECT_EQ(cgroup_cores(root.path()), 1);
}

}  // namespace
}  // namespace headrace
