import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import truedraft
from tests.support.plain_grpc import plain_grpc_server
from tests.support.scripted import (
    FINISH,
    PATIENCE_SECONDS,
    ScriptedReplica,
    scripted_server,
    start_and_stall,
    stay_queued,
)
from truedraft_cluster.protocol.engine import EngineRequest, Update
from truedraft_workers.protocol.plan import PositionTrace
from truedraft_workers.protocol.sampling_params import SamplingParams


def test_a_completion_carries_everything_that_the_replica_reported(served):
    completion = served.client.generate("hi", seed=7)

    assert completion == truedraft.Completion(
        request_id=served.replica.next_arrival().id,
        text="aé!",
        content="aé!",
        token_ids=(97, 0xC3, 0xA9, 33, 256),
        prompt_token_ids=(104, 105),
        finish_reason="stop",
        seed=7,
        cached_tokens=0,
        ttft_seconds=0.25,
        decode_seconds=0.5,
        spec_verify_ct=2,
        spec_num_correct_drafts=3,
        spec_num_proposed_drafts=8,
        spec_accept_rate=0.375,
        spec_accept_length=2.5,
        spec_correct_drafts_histogram=(0, 1, 1),
        system_fingerprint="fp-scripted",
        exact=True,
        logits_digest=None,
        trace=(),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        completion.text = ""


def test_every_option_reaches_the_replica(served):
    options = {"max_tokens": 9, "temperature": 0.7, "seed": 2**64 - 1}
    flags = {"ignore_eos": True, "trace": True}
    served.client.generate(token_ids=[0, 256], **options, **flags)
    list(served.client.stream(token_ids=[0, 256], **options, **flags))

    for request in (served.replica.next_arrival(), served.replica.next_arrival()):
        assert request == EngineRequest(
            request.id, (0, 256), 9, SamplingParams(0.7, 2**64 - 1), continues_prompt=True, **flags
        )


def test_a_trace_has_an_entry_for_each_token(served):
    completion = served.client.generate("hi", trace=True)

    assert completion.logits_digest == "d1935"
    assert tuple(entry.token_id for entry in completion.trace) == completion.token_ids
    assert completion.trace[0] == truedraft.TokenTrace(
        token_id=97, digest="6101", top_ids=(97, 0), top_logits=(2.5, 1.0), margin=1.5
    )


def test_chunks_join_up_to_the_unary_answer(served):
    chunks = list(served.client.stream("hi", seed=7, trace=True))
    whole = served.client.generate("hi", seed=7, trace=True)

    assert [(c.text, c.token_ids, c.accepted_drafts, c.accepted_text_length) for c in chunks] == [
        ("a", (97,), 0, 0),
        ("", (0xC3,), 0, 0),
        ("é!", (0xA9, 33, 256), 2, 2),
    ]
    assert {(chunk.choice_index, chunk.seed) for chunk in chunks} == {(0, 7)}
    assert [chunk.completion is None for chunk in chunks] == [True, True, False]
    assert dataclasses.replace(chunks[-1].completion, request_id=whole.request_id) == whole


def test_an_answer_may_be_larger_than_the_default_grpc_limit(served):
    position = PositionTrace(bytes(1024), (1, 0), (1.0, 0.0))
    served.replica.script = lambda request: [
        Update(request.id, token_ids=(1,) * 3000, trace=(position,) * 3000, finish=FINISH)
    ]

    assert len(served.client.generate("hi", trace=True).trace) == 3000


def test_info_describes_the_server(served):
    info = served.client.info()

    assert info.version[0].isdigit()
    assert info == truedraft.ServerInfo(
        version=info.version,
        model="tiny/target",
        served_model_name="tiny/target",
        drafter="tiny/draft",
        drafter_kind="model",
        width=4,
        tp=2,
        transport="shm",
        context_length=64,
        vocab_size=257,
        dtype="auto",
        kernel_set="avx2",
        numerics_class="fma",
        numerics_version=3,
        exact=True,
        matmul="exact",
        system_fingerprint="fp-scripted",
        rank_cores=((0, 1), (2,)),
        kv_cache_tokens=4096,
        max_running_requests=8,
        max_queued_requests=1024,
        has_chat_template=True,
        max_width=8,
        prefix_cache=True,
        tool_format="generic",
    )


def test_info_counts_replicas_and_their_hosts():
    replica = ScriptedReplica()
    replica.info = dataclasses.replace(replica.info, rank_hosts=("a", "b", "a"))
    with scripted_server(replica) as served:
        info = served.client.info()

    assert (info.replicas, info.hosts) == (1, 2)


def test_leaving_a_stream_cancels_its_request_and_ends_iteration(served):
    served.replica.script = start_and_stall
    with served.client.stream("hi") as stream:
        next(stream)

    assert served.replica.next_cancellation() == served.replica.next_arrival().id
    assert list(stream) == []


def test_dropping_a_stream_cancels_its_request(served):
    served.replica.script = start_and_stall
    for _ in served.client.stream("hi"):
        break

    assert served.replica.next_cancellation() == served.replica.next_arrival().id


def test_closing_a_stream_releases_a_reader_on_another_thread(served):
    served.replica.script = stay_queued
    with ThreadPoolExecutor() as pool, served.client.stream("hi") as stream:
        reading = pool.submit(list, stream)
        served.replica.next_arrival()

    assert reading.result() == []


def test_closing_the_client_cancels_calls_in_flight_and_later_ones(served):
    served.replica.script = stay_queued
    with ThreadPoolExecutor() as pool:
        call = pool.submit(served.client.generate, "hi")
        served.replica.next_arrival()
        served.client.close()

    with pytest.raises(truedraft.RequestCancelledError):
        call.result()
    with pytest.raises(truedraft.RequestCancelledError, match="closed"):
        served.client.info()


@pytest.mark.parametrize("timeout", [1e30, float("inf")])
def test_a_vast_timeout_is_not_taken_to_have_passed(served, timeout):
    assert served.client.generate("hi", timeout=timeout).text == "aé!"


def test_a_missing_server_is_unavailable():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with (
            truedraft.Client(address) as client,
            pytest.raises(truedraft.UnavailableError, match=address),
        ):
            client.info()


def test_a_loopback_server_is_not_reached_through_a_proxy(served):
    code = f"import truedraft; print(truedraft.Client({served.address!r}).info().model)"
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        printed = subprocess.check_output(
            [sys.executable, "-c", code], env=environment | {"https_proxy": proxy}, text=True
        )

    assert printed == "tiny/target\n"


def test_a_method_that_the_server_lacks_says_so(connect):
    with (
        plain_grpc_server() as address,
        pytest.raises(truedraft.InternalError, match="UNIMPLEMENTED"),
    ):
        connect(address).tokenize("hello")


@pytest.mark.parametrize("method", ["generate", "stream", "generate_batch"])
def test_ctrl_c_in_the_middle_of_starting_a_call_leaves_the_client_usable(
    served, monkeypatch, method
):
    spin = grpc._channel._run_channel_spin_thread

    def interrupt_first(state):
        """By now gRPC has made the call, and has no thread to poll it."""
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        spin(state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(grpc._channel, "_run_channel_spin_thread", interrupt_first)
        getattr(served.client, method)(["hi"] if method == "generate_batch" else "hi")
        time.sleep(PATIENCE_SECONDS)  # The signal ends this, if it comes so late.

    assert served.client.generate("hi", timeout=PATIENCE_SECONDS).text == "aé!"


def test_the_traceback_of_ctrl_c_does_not_keep_a_dropped_stream_running(served, monkeypatch):
    served.replica.script = stay_queued

    def interrupt(call):
        served.replica.next_arrival()
        raise KeyboardInterrupt

    monkeypatch.setattr(grpc._channel._MultiThreadedRendezvous, "_next", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        list(served.client.stream("hi"))

    assert served.replica.next_cancellation() and kept.traceback
