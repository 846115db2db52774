import os
import re
import signal
import time

import pytest

from rayform import InputError
from rayform.jobs.documents import limits
from rayform.jobs.documents.isolation import isolated


@pytest.mark.parametrize(
    ("call", "limit", "cause"),
    [
        ((signal.raise_signal, signal.SIGSEGV), None, r"crashed the parser \(Segmentation fault\)"),
        ((re.match, "(a+)+b", "a" * 99), "MAX_CPU_SECONDS", "takes more than the limit of 0.2 s"),
        ((time.sleep, 999), "MAX_WAIT_SECONDS", "did not answer within 0.2 s"),
        ((bytearray, 2**33), None, "limit of 4 GiB of memory"),
        ((int, "x"), None, r"damaged \(ValueError"),
    ],
)
def test_a_failure_names_its_cause_and_the_next_call_works(call, limit, cause, monkeypatch):
    with monkeypatch.context() as patch:
        if limit:
            patch.setattr(limits, limit, 0.2)
        with pytest.raises(InputError, match=cause):
            isolated(*call)
    assert isolated(os.getppid) == os.getpid()


def test_a_child_is_reused_and_one_that_died_while_idle_fails_nothing():
    child = isolated(os.getpid)
    assert isolated(os.getpid) == child
    os.kill(child, signal.SIGKILL)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert isolated(os.getpid) != child
