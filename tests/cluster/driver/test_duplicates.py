"""Which of several equal requests run, with no Ray."""

import pytest

from rayform.cluster.driver.duplicates import Duplicates
from rayform.cluster.driver.requests import ClientRun, PendingRequest
from rayform.params import wire
from rayform.params.outputs import CompletionOutput, RequestOutput


def request(key=b"key"):
    return PendingRequest(0, ClientRun(), 0, b"", wire.PackedParams(), [], 0, 0, shared_key=key)


def encoded(*, valid=True, resampled=False):
    sample = CompletionOutput(0, "x" * 800, [], valid=valid, parsed={"a": 1})
    return wire.encode_output(RequestOutput("0", None, [], [sample], finished=True, resampled=resampled))


@pytest.mark.parametrize("output", [encoded(valid=False), encoded(resampled=True), b""])
def test_after_anything_but_a_valid_first_attempt_each_request_runs_by_itself(output):
    duplicates, (leader, *followers) = Duplicates(10_000), [request() for _ in range(3)]
    assert duplicates.sort([leader, *followers]) == ([leader], [])
    assert duplicates.release(leader, output) == (followers, [])
    assert duplicates.sort([late := request()]) == ([late], [])
    assert (late.shared_key is not None, duplicates.count) == (not output, 0)  # A dead worker leaves no trace.


def test_another_run_takes_over_from_a_leader_that_was_aborted():
    duplicates, (leader, gone, second, third) = Duplicates(10_000), [request() for _ in range(4)]
    duplicates.sort([leader, gone, second, third])
    gone.run.is_over = True
    assert duplicates.release(leader, None) == ([second], [])
    assert duplicates.release(second, encoded()) == ([], [(third, encoded())])


def test_the_outputs_that_were_used_longest_ago_are_forgotten():
    duplicates, ran = Duplicates(2500), []
    for key in b"abacab":
        for leader in duplicates.sort([request(bytes([key]))])[0]:
            ran.append(chr(key))
            duplicates.release(leader, encoded())
    assert ran == list("abcb")
