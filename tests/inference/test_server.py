"""Tests of the inference server's batching, and of its isolation from clients that stall, exit or are interrupted."""

import os
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_accelerator import FixedLatencyNetwork
from support.loopback_cameras import wait_until

from edgeface.inference.client import InferenceClient
from edgeface.inference.gpu import DeviceError
from edgeface.inference.onnx_model import create_yunet_model
from edgeface.inference.server import InferenceServer
from edgeface.inference.transport import ArrayChannel

MODEL = create_yunet_model(Path("unused.onnx"))
UNREACHABLE_DELAY_SECONDS = 3600  # This queue delay is longer than any test.


def compute_heads(image):
    """Return two heads that identify the image: its first pixel, and its size."""
    return [image[:1, 0].astype(np.float32), np.array([image.shape[:2]], np.float32)]


def create_images(*values, side=128):
    return [np.full((side, side, 3), value, np.uint8) for value in values]


def open_channel(server, network):
    return ArrayChannel(server.connect([(MODEL, network)]))


def connect_client(server, network):
    channel = open_channel(server, network)
    return InferenceClient(MODEL, lambda: channel)


def infer_pixel_values(client, images):
    """Run `images` through `client`, and return the pixel value that the network reports for each."""
    return client.run(images)[0][:, 0].tolist()


@pytest.fixture
def network():
    return FixedLatencyNetwork(compute_heads)


@pytest.fixture(scope="module")
def server():
    return InferenceServer()


@given(st.lists(st.tuples(st.integers(1, 20), st.sampled_from([32, 128, 288, 704])), min_size=1, max_size=6))
def test_each_client_receives_the_output_rows_of_its_images(server, requests):
    network = FixedLatencyNetwork(compute_heads, latency=0)
    client = InferenceClient(MODEL, lambda: open_channel(server, network))

    def check_request(index):
        image_count, side = requests[index]
        values = [20 * index + offset for offset in range(image_count)]
        pixels, sizes = client.run(create_images(*values, side=side))
        assert (pixels[:, 0].tolist(), sizes.tolist()) == (values, [[side, side]] * image_count)

    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(check_request, range(len(requests))))
    for (side, _), batch_sizes in network.batch_sizes.items():
        assert max(batch_sizes) <= MODEL.select_profile(*create_images(0, side=side)).max_shape[0]


def test_requests_of_sixteen_clients_are_batched_together(network):
    server = InferenceServer(max_queue_delay=UNREACHABLE_DELAY_SECONDS)  # Batching is then deterministic.
    clients = [connect_client(server, network) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(
            lambda index: [infer_pixel_values(clients[index], create_images(index)) for _ in range(5)], range(16)
        )
    assert list(results) == [[[index]] * 5 for index in range(16)]
    assert statistics.mean(network.batch_sizes[128, 128]) == 16


def test_single_client_does_not_wait_for_the_queue_delay(network):
    assert infer_pixel_values(
        connect_client(InferenceServer(max_queue_delay=UNREACHABLE_DELAY_SECONDS), network), create_images(7)
    ) == [7]


@pytest.mark.timeout(30)  # A server that waits for the idle client never replies.
def test_request_runs_after_the_queue_delay_if_another_client_is_idle(network):
    server = InferenceServer(max_queue_delay=0.05)
    clients = [connect_client(server, network) for _ in range(2)]
    start_time = time.monotonic()
    assert infer_pixel_values(clients[0], create_images(7)) == [7]
    assert time.monotonic() - start_time >= 0.05


@pytest.mark.parametrize("closes_channel", [False, True], ids=["stalls", "dies"])
def test_unread_reply_does_not_block_other_clients(server, network, closes_channel):
    channel = open_channel(server, network)
    channel.send("detector", [create_images(1, side=1920)])
    if closes_channel:
        channel.close()
    client = connect_client(server, network)
    assert [infer_pixel_values(client, create_images(value)) for value in range(3)] == [[0], [1], [2]]


def test_disconnected_client_does_not_delay_a_batch(network):
    server = InferenceServer(max_queue_delay=UNREACHABLE_DELAY_SECONDS)
    channel, client = open_channel(server, network), connect_client(server, network)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(infer_pixel_values, client, create_images(7))
        channel.close()
    assert result.result() == [7]


@pytest.mark.parametrize("error", [DeviceError("the GPU fell off the bus"), RuntimeError("the GPU fell off the bus")])
def test_batch_error_is_propagated_to_every_client(error):
    def raise_error(_):
        raise error

    server, network = InferenceServer(max_queue_delay=UNREACHABLE_DELAY_SECONDS), FixedLatencyNetwork(raise_error)
    clients = [connect_client(server, network) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(client.run, create_images(1)) for client in clients]
    for result in results:
        with pytest.raises(DeviceError, match="fell off the bus"):
            result.result()


def test_call_timeout_raises_device_error(monkeypatch):
    call_started, call_released, server = threading.Event(), threading.Event(), InferenceServer()
    network = FixedLatencyNetwork(lambda image: call_started.set() or (call_released.wait() and compute_heads(image)))
    monkeypatch.setattr("edgeface.inference.server.CALL_TIMEOUT_SECONDS", 0)
    server.check_responsive()
    (channel := open_channel(server, network)).send("detector", [create_images(1)])
    call_started.wait()
    with pytest.raises(DeviceError, match="has not answered"):
        server.check_responsive()
    call_released.set()
    assert channel.receive()[0] is None


def test_reply_to_interrupted_call_is_not_returned_to_the_next_call(server):
    interrupted = threading.Event()

    def interrupt_first_call(image):
        if not interrupted.is_set():
            os.kill(os.getpid(), signal.SIGUSR1)
            wait_until(interrupted.is_set)
        return compute_heads(image)

    network = FixedLatencyNetwork(interrupt_first_call)
    client = InferenceClient(MODEL, lambda: open_channel(server, network))
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.run(create_images(1))
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
        interrupted.set()
    assert infer_pixel_values(client, create_images(2)) == [2]
