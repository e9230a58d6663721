import os
import socket
import time
from contextlib import closing

import pytest

from collage.workers.local import JobFailed, JobStarved, Workers


@pytest.fixture
def workers(tmp_path):
    with closing(Workers(tmp_path, 2)) as workers:
        yield workers


def test_a_worker_outlives_an_error_and_ends_when_closed(workers):
    pid = workers.call(os.getpid)
    with pytest.raises(JobFailed, match="invalid literal"):
        workers.call(int, "one")
    assert workers.call(os.getpid) == pid != os.getpid()
    workers.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_hung_worker_is_replaced(workers):
    pid = workers.call(os.getpid)
    with pytest.raises(JobStarved, match="did not finish"):
        workers.call_within(0.1, time.sleep, 600)
    assert workers.call(os.getpid) != pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_crash_costs_one_job(workers):
    first, crashed, last = workers.map(eval, ["1", "__import__('os')._exit(3)", "2"])
    assert (first, last) == (1, 2)
    assert "crashed (exit status 3)" in str(crashed)


def test_a_full_disk_is_not_the_jobs_fault(workers):
    with pytest.raises(OSError, match="No space left"):
        workers.call(exec, "raise OSError(28, 'No space left on device')")


def test_the_programs_default_timeout_for_sockets_does_not_reach_the_workers(workers):
    socket.setdefaulttimeout(0.01)
    try:
        assert workers.call(len, bytes(1 << 24)) == 1 << 24
    finally:
        socket.setdefaulttimeout(None)
