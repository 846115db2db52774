"""Requests with images and long bodies, on their way through the cluster."""

import itertools
import os
import zlib
from collections import Counter, defaultdict

import pytest

from rayform import RequestOutput, SamplingParams
from rayform.cluster import packing
from rayform.params import media
from rayform.params.requests import Request, TextPrompt
from tests.cluster.support import answers, ask, deploy, in_order, texts
from tests.support.stub import Stub

KIB = 2**10
WINDOW_BYTES = 256 * KIB


def scan(number, nbytes=KIB):
    return number.to_bytes(4) * (nbytes // 4)


def about(*images, text="Total?"):
    return Request(TextPrompt(text, images=list(images)), SamplingParams())


def tell_what_arrived(engine):
    def answer(request, seed, sample):
        held = {id(image): len(image) for each, *_ in list(engine.requests.values()) for image in each.prompt.images}
        return f"{os.getpid()} {sum(held.values())} {checksum(request)}"

    engine.stub.answer = answer


def checksum(request):
    return zlib.crc32(b"|".join([request.prompt.text.encode(), *request.prompt.images]))


def told(deployment, requests):
    """The process that ran each request, and the bytes of images that its engine held, once it arrived intact."""
    pids, held, checksums = zip(*(map(int, text.split()) for text in texts(deployment, requests)), strict=True)
    assert list(checksums) == [checksum(request) for request in requests]
    return pids, held


@pytest.fixture(scope="module")
def pair(private_ray, tmp_path_factory):
    stub = Stub(seconds=0.002, on_start=tell_what_arrived, kill_once=("fatal", tmp_path_factory.mktemp("stub") / "hit"))
    with deploy(stub, {"replica_attached_bytes": WINDOW_BYTES}, replicas=2, max_num_seqs=16) as deployment:
        yield deployment


def test_images_and_long_bodies_arrive_intact_among_text(pair):
    long = "word " * packing.MAX_INLINE_BYTES
    told(pair, [about(scan(1), scan(2), scan(1)), ask("short"), ask(long), about(scan(2), b"", text=long)] * 5)


def test_rows_with_the_same_image_go_to_one_replica_and_the_images_spread(pair):
    numbers = [number for _ in range(3) for number in range(100, 130)] + [n for n in range(200, 280) for _ in range(3)]
    pids, _ = told(pair, [about(scan(number), text=f"Question {index}?") for index, number in enumerate(numbers)])
    homes = defaultdict(set)
    for number, pid in zip(numbers[:90], pids, strict=False):
        homes[number].add(pid)
    assert [len(each) for each in homes.values()] == [1] * 30
    assert len(set(pids[:90])) == 2


def test_many_rows_with_one_image_use_all_replicas_and_one_copy_in_each(pair):
    image = scan(3, 200 * KIB)
    pids, held = told(pair, [about(image, text=str(index)) for index in range(200)])
    assert len(Counter(pids)) == 2
    assert set(held) == {len(image)}


def test_an_engine_holds_bounded_bytes_and_still_takes_a_larger_image(pair):
    _, held = told(pair, [about(scan(number, 100 * KIB)) for number in range(40)])
    assert WINDOW_BYTES / 2 < max(held) <= WINDOW_BYTES + 100 * KIB
    told(pair, [about(scan(number, 5 * WINDOW_BYTES)) for number in range(3)])


def test_requests_are_read_bounded_bytes_ahead(pair):
    counter = itertools.count()
    outputs = pair.client.run(about(scan(number, 2**20)) for number in counter)
    assert len(list(itertools.islice(outputs, 20))) == 20
    outputs.close()
    assert next(counter) <= 20 + 1 + packing.SUBMISSION_BYTES // 2**20


def test_a_request_that_failed_before_keeps_its_place(pair):
    samples = answers(pair, [about(scan(1)), RequestOutput.failed(0, "the image is null", 1), ask("b")])
    assert [sample.error for sample in samples] == [None, "the image is null", None]
    assert in_order(pair.client.run([RequestOutput.failed(0, "a", 1)] * 600), 600)


def test_images_outlive_a_replica(pair):
    told(pair, [about(scan(number), text="fatal" if number == 5 else "") for number in range(20)])
    assert pair.stats().retried_requests


def test_a_submission_is_bounded_and_has_no_large_bytes_in_it():
    requests = enumerate([ask("a" * 3 * 2**20), *(about(scan(number // 2, 2**20)) for number in range(40))])
    submission, attached, _ = packing.pack(requests, 0)
    assert len(submission.requests) == len(attached) == 10
    assert sum(len(body) for _, body, *_ in submission.requests) < KIB
    assert len({id(each.reference) for attachments in attached.values() for each in attachments}) == 6
    assert next(requests)[0] == 10


def test_too_many_bytes_fail_their_request(monkeypatch):
    monkeypatch.setattr(media, "MAX_REQUEST_BYTES", KIB)
    submission, _, [failure] = packing.pack(enumerate([about(scan(1)), about(scan(1), scan(2))]), 0)
    assert (len(submission.requests), failure.request_id) == (1, "1")
    assert "together are larger" in failure.outputs[0].error
