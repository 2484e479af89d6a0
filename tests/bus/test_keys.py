"""Tests of publishing to other machines: CURVE keys, and the catch-up socket's endpoint."""

import stat

import pytest
import zmq
from conftest import run_cli
from support.alerts import read_sequence_numbers, start_event_sink
from support.loopback_cameras import EventCollector, find_free_port
from zmq.utils.monitor import recv_monitor_message

import edgeface
from edgeface.bus.endpoints import derive_catch_up_endpoint, resolve_catch_up_endpoint, validate_bind_endpoint
from edgeface.bus.keys import Keyring, read_key_pair


@pytest.fixture
def keys_directory(tmp_path):
    """A keyring that has issued desk.key and van.key, which are in `tmp_path`."""
    for name in ("desk", "van"):
        Keyring(tmp_path / "keys").issue_key(name, tmp_path / f"{name}.key")
    return tmp_path / "keys"


def connect_dealer(dealer, endpoint, key_path):
    """Connect `dealer` to `endpoint` with the CURVE key in `key_path`."""
    key_pair = read_key_pair(key_path)
    dealer.linger, dealer.curve_serverkey = 0, key_pair.server.encode()
    dealer.curve_publickey, dealer.curve_secretkey = key_pair.public.encode(), key_pair.secret.encode()
    dealer.connect(endpoint)


def test_keys_command_issues_revokes_and_lists_keys(keys_directory, tmp_path):
    assert run_cli("keys", "new", "gate", "--keys", keys_directory, cwd=tmp_path).returncode == 0
    assert read_key_pair(tmp_path / "gate.key").public.encode() == Keyring(keys_directory).read_client_keys()["gate"]
    assert run_cli("keys", "revoke", "van", "--keys", keys_directory).returncode == 0
    assert run_cli("keys", "list", "--keys", keys_directory).stdout.split()[::2] == ["desk", "gate"]


def test_existing_key_file_is_not_overwritten(keys_directory, tmp_path):
    original_key = read_key_pair(tmp_path / "van.key")
    with pytest.raises(edgeface.EdgefaceError, match="exists"):
        Keyring(keys_directory).issue_key("other", tmp_path / "van.key")
    assert read_key_pair(tmp_path / "van.key") == original_key


def test_key_files_are_owner_only(keys_directory, tmp_path):
    file_modes = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.*")]
    assert (file_modes, stat.S_IMODE(keys_directory.stat().st_mode)) == ([0o600] * 5, 0o700)


def test_subscriber_without_key_is_rejected(gallery, keys_directory):
    with (
        start_event_sink(gallery, endpoint := f"tcp://127.0.0.1:{find_free_port()}", keys_directory),
        pytest.raises(edgeface.EdgefaceError, match="--key"),
    ):
        next(edgeface.listen(endpoint, timeout=20))


def test_revocation_disconnects_only_that_subscriber_and_blocks_its_catch_up(gallery, keys_directory, tmp_path):
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    with (
        start_event_sink(gallery, endpoint, keys_directory) as send_alerts,
        EventCollector(endpoint, tmp_path / "desk.key") as desk_collector,
    ):
        send_alerts(1)
        van_messages = edgeface.listen(endpoint, key=tmp_path / "van.key", timeout=20)
        assert read_sequence_numbers(van_messages, 1) == [1]
        Keyring(keys_directory).revoke_key("van")
        with pytest.raises(edgeface.EdgefaceError, match="refused this key"):
            next(van_messages)
        send_alerts(1)
        desk_collector.wait_for_message(0, topic="candidate", seq=2)
        heartbeat = desk_collector.wait_for_message(0, state="heartbeat")
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as dealer,
            dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor,
        ):
            connect_dealer(dealer, heartbeat.catch_up, tmp_path / "van.key")
            assert monitor.poll(20_000)
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    assert [event.seq for event in desk_collector.find_messages(topic="candidate")] == [1, 2]


def test_remote_catch_up_endpoint_uses_next_port_on_same_host():
    assert derive_catch_up_endpoint(validate_bind_endpoint("tcp://*:5555", is_encrypted=True)) == "tcp://*:5556"
    assert resolve_catch_up_endpoint("tcp://0.0.0.0:5556", "tcp://van.example:5555") == "tcp://van.example:5556"
