"""A Ray cluster of two nodes that talks to 127.0.0.1 and to nothing else.

It lives in a process of its own, which takes orders on its standard input and ends with it.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


class Loopback:
    def __init__(self, process, folder):
        self._process, self.folder = process, folder
        self.token_path = folder / ".ray/auth_token"  # The cluster makes one of its own.
        self.address = self._order("start")

    def start_second_node(self):
        self._order("start")

    def kill_second_node(self):
        self._order("kill")

    def _order(self, word):
        print(word, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().strip()
        assert answer, "the cluster has failed"
        return answer


@contextmanager
def loopback_cluster():
    # Not under pytest's folder: the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        # Without this file the head asks the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": folder,
            "TMPDIR": folder,
            "RAY_TMPDIR": folder,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # Otherwise it reports that reporting is off.
            # Otherwise it finds its address by pointing a socket at a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # Other tests' memory is not the nodes' concern.
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-P", __file__]
        with subprocess.Popen(command, env=environment, process_group=0, **pipes) as process:
            yield Loopback(process, Path(folder))


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    node = {
        "node_ip_address": "127.0.0.1",
        "object_store_memory": 100 << 20,
        "resources": {"TPU": 0},  # On a machine with one, it would ask the metadata service.
        "include_log_monitor": False,
    }
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, no_monitor=True, **node)
        for order in sys.stdin:
            if order.strip() == "kill":
                cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
            elif not cluster.worker_nodes:
                cluster.add_node(**node)
            print(cluster.address, file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    serve()
