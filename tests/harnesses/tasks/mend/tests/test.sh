#!/bin/bash
cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null | cut -d' ' -f1
df -m --output=size / | tail -n 1
getent hosts other.test
python3 -c 'from sums import add; assert add(2, 3) == 5' 2>/dev/null
echo $(($? == 0)) >/logs/verifier/reward.txt
