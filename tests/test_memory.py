from types import SimpleNamespace

import psutil
import pytest

import flowopt as fo
from flowopt import memory

GB = 10**9
FIRST = {
    "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/unseen\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GB,
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {2 * GB}\ntotal_inactive_file {GB}\n",
}
SECOND = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": 3 * GB,
    "sys/fs/cgroup/job/memory.current": 3 * GB,
    "sys/fs/cgroup/job/memory.stat": f"anon {GB}\nactive_file {GB}\ninactive_file {GB}\n",
}


@pytest.mark.parametrize(("files", "host", "free"), [(FIRST, 100, 2), (SECOND, 100, 2), (SECOND, 1, 1), ({}, 5, 5)])
def test_the_smaller_of_the_host_s_and_the_container_s_memory_counts(files, host, free, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host * GB))
    memory.require_memory(0.6 * free * GB / 8, "It", "")
    with pytest.raises(fo.TooLargeError):
        memory.require_memory(0.8 * free * GB / 8, "It", "")
