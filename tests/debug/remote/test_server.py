"""What servers and hooks refuse."""

import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from jaxhooks.debug import DebugServer, GrpcDebugHook, debug_pb2 as pb
from jaxhooks.debug.remote.proofs import JobProof
from tests.debug.model import LONG

HELLO = pb.Report(hello=pb.Hello(name="mock"))
LISTING = pb.Report(listing=pb.Listing(watchables=[pb.Watchable(name="x", dtype="uint8")]))


def attach(server, *reports, metadata=()):
    """Plays a job that sends `reports`, and returns the orders that it got."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        method = "/jaxhooks.debug.v1.Debugger/Attach"
        call = channel.stream_stream(method, pb.Report.SerializeToString, pb.Order.FromString)
        return list(call(iter(reports), timeout=LONG, metadata=metadata))


def value(**fields):
    return pb.Report(value=pb.Value(**{"name": "x", "dtype": "uint8", "data": b"1"} | fields))


def test_a_server_starts_once_and_stops_once():
    server = DebugServer()
    with pytest.raises(RuntimeError, match="has not started, so it cannot stop"):
        server.stop()
    server.start()
    assert server.address.startswith("127.0.0.1:")
    with pytest.raises(RuntimeError, match=f"has already started, at {server.address}"):
        server.start()
    with pytest.raises(OSError, match="The port may be in use"):
        DebugServer(port=int(server.address.rpartition(":")[2])).start()
    server.stop()
    with pytest.raises(RuntimeError, match="has already stopped"):
        server.stop()
    with pytest.raises(RuntimeError, match="has stopped, and cannot restart"):
        server.start()
    with pytest.raises(RuntimeError, match="has stopped, so no job can connect"):
        server.wait_for_job()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_a_server_beyond_loopback_needs_a_token(host):
    # Never started, so nothing is bound.
    with pytest.raises(ValueError, match="so it needs a token"):
        DebugServer(host=host)
    with pytest.raises(ValueError, match="token is empty"):
        DebugServer(host=host, token="")
    assert DebugServer(host=host, token="secret").jobs == ()


@pytest.mark.parametrize(
    ("addresses", "error", "message"),
    [
        (6064, TypeError, "must be a 'host:port' string or a list of them, but got 6064"),
        (("localhost", 6064), ValueError, "'localhost' is not a debugger's address"),
        (["localhost:1", None], TypeError, "but got None"),
        (b"localhost:1", TypeError, "but got b'localhost:1'"),
        ("http://localhost:1", ValueError, "Write host:port or grpc://host:port"),
        ("localhost:70000", ValueError, "is not a debugger's address"),
        (["localhost:1", "grpc://localhost:1"], ValueError, "localhost:1 is given twice"),
        ([], ValueError, "addresses is empty"),
    ],
)
def test_a_bad_address_is_refused(addresses, error, message):
    with pytest.raises(error, match=message):
        GrpcDebugHook(addresses)


def test_a_malformed_report_ends_only_its_own_call():
    cases = {
        "must start with a hello": [LISTING],
        "'y' was not listed": [HELLO, LISTING, value(name="y")],
        "'object' is not the name of a numeric dtype": [HELLO, LISTING, value(dtype="object")],
        "cannot reshape": [HELLO, LISTING, value(shape=[2**40])],
        "above the limit of 10 bytes": [HELLO, LISTING, value(shape=[11], data=bytes(11))],
    }
    with DebugServer(max_bytes=10) as server:
        for message, reports in cases.items():
            with pytest.raises(grpc.RpcError, match=message):
                attach(server, *reports)
        with pytest.raises(grpc.RpcError, match="larger than max"):
            attach(server, HELLO, LISTING, value(data=bytes(2**25 + 100)))
        attach(server, HELLO, LISTING, value(), pb.Report(delivery=pb.Delivery(step=3)))
    assert server.jobs[-1].latest == {"x": (3, ord("1"))}


def test_a_proof_of_the_token_lets_one_call_in():
    with DebugServer(token="sesame") as server:
        with pytest.raises(grpc.RpcError) as refusal:
            attach(server)
        proof = JobProof(b"sesame", refusal.value.trailing_metadata())
        attach(server, HELLO, metadata=proof.metadata)
        with pytest.raises(grpc.RpcError, match="its token is missing or wrong"):
            attach(server, HELLO, metadata=proof.metadata)
    assert len(server.jobs) == 1


def test_a_failing_callback_is_logged_and_the_job_stays(caplog):
    with DebugServer(on_event=lambda event: 1 / 0) as server:
        attach(server, HELLO, LISTING)
    assert "on_event failed on a 'connected' event" in caplog.text
    assert list(server.jobs[0].watchables) == ["x"]


@pytest.mark.slow
def test_only_the_grpc_names_need_the_extra():
    script = """
import sys; sys.modules["grpc"] = None
import jaxhooks as jh, pytest
assert jh.debug.tap("x", 1) == 1 and jh.debug.DumpHook and jh.debug.DumpReader
for name in "GrpcDebugHook", "DebugServer":
    with pytest.raises(ImportError, match=r'needs the debug extra.*pip install "\\.\\[debug\\]"'):
        getattr(jh.debug, name)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


def test_the_generated_code_matches_the_proto_and_pins_no_runtime(tmp_path):
    assert "runtime_version" not in Path(pb.__file__).read_text()
    protoc = pytest.importorskip("grpc_tools.protoc")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    proto, out = Path(pb.__file__).with_name("debug.proto"), tmp_path / "descriptors"
    assert protoc.main(["protoc", f"-I{proto.parents[2]}", f"-o{out}", str(proto)]) == 0
    (fresh,) = FileDescriptorSet.FromString(out.read_bytes()).file
    for message in fresh.message_type:
        for field in [*message.field, *(f for inner in message.nested_type for f in inner.field)]:
            field.ClearField("json_name")
    assert fresh == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
