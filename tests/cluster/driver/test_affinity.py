"""The order in which requests with images leave the driver's queue."""

from collections import Counter

from rayform.cluster.driver.requests import PendingRequest
from rayform.cluster.driver.routing import Router
from rayform.params.attachments import Attachment, Holdings
from rayform.params.wire import PackedParams


class Recorder:
    """A replica without workers."""

    draining, latency, grammars = False, 0, frozenset()

    def __init__(self):
        self.requests, self.attached, self.order = {}, Holdings(), []

    def assign(self, requests):
        for request in requests:
            self.requests[request.id] = request
            self.attached.hold(request.id, request.attachments, lambda _: None)
            self.order.append(request.id)

    def finish(self):
        for request_id in self.requests:
            self.attached.release(request_id)
        self.requests.clear()


def pending(images, first_id=0):
    """None stands for a request with only text."""
    return [
        PendingRequest(index, None, index, b"", PackedParams(), [image or 0], 0, 0, attachments_of(image))
        for index, image in enumerate(images, first_id)
    ]


def attachments_of(image):
    return [] if image is None else [Attachment(bytes([image]), 10, None)]


def drain(router, replicas):
    while True:
        router.dispatch(replicas)
        if not any(replica.requests for replica in replicas):
            return
        for replica in replicas:
            replica.finish()


def test_rows_with_one_image_leave_together_however_far_apart_and_small_the_batch():
    router, replicas, images = Router(1, 3600, 1000), [Recorder(), Recorder()], [*range(1, 41)] * 3
    router.add(pending(images))
    drain(router, replicas)
    for replica in replicas:
        seen = [images[index] for index in replica.order]
        assert seen == sorted(seen) and list(Counter(seen).values()) == [3] * 20


def test_a_late_row_follows_its_image_to_the_busier_replica():
    router, replicas = Router(8, 3600, 1000), [Recorder(), Recorder()]
    for requests in (pending([1, 1, 1, 2]), pending([1], first_id=4)):
        router.add(requests)
        router.dispatch(replicas)
    assert [replica.order for replica in replicas] == [[0, 1, 2, 4], [3]]


def test_neither_text_nor_images_starve_the_other_and_ended_requests_are_dropped():
    router, replica, requests = Router(1, 3600, 1000), Recorder(), pending([None, None, 1, 2, None, None, 3, 4, 5])
    router.add(requests)
    requests[6].done = True
    router.drop_done()
    drain(router, [replica])
    assert replica.order == [0, 1, 2, 3, 4, 5, 7, 8]
