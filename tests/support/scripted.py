"""The real front door on loopback, before a replica that says whatever a test tells it to."""

import asyncio
import queue
import tempfile
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import truedraft
from tests.support.tiny import EOS_ID, save_byte_tokenizer
from truedraft_cluster.config import EngineOptions, ListenOptions, ServiceOptions
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.engine import Finish, ReplicaInfo, SpecStats, Update
from truedraft_cluster.server import start_server
from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.protocol.plan import Logprob, PositionTrace
from truedraft_workers.protocol.rank_config import RankInfo
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

PATIENCE_SECONDS = 60
ANY_PORTS = ListenOptions(grpc_port=0, http_port=0)
DEFAULT_SERVICE = ServiceOptions()
CONTEXT_LENGTH = 64
VOCAB_SIZE = 257
WIDEST = 8
METRICS = b"# TYPE truedraft_spec_accept_length gauge\ntruedraft_spec_accept_length 2.5\n"

FINISH = Finish(
    reason="stop",
    completion_tokens=5,
    spec=SpecStats(
        verify_ct=2,
        num_correct_drafts=3,
        num_proposed_drafts=8,
        accept_rate=0.375,
        accept_length=2.5,
        correct_drafts_histogram=(0, 1, 1),
    ),
    ttft_seconds=0.25,
    decode_seconds=0.5,
    logits_digest=None,
)
ABORTED = replace(FINISH, reason="abort")
RANK = RankInfo(
    kernel_set="avx2",
    matmul="exact",
    exact=True,
    numerics_class="fma",
    numerics_version=3,
    system_fingerprint="fp-scripted",
    weight_bytes=1000,
    warnings=(),
)


def answer(request):
    """Says "aé!" and stops, in three rounds. The second ends inside a character."""

    def update(tokens, pieces, **fields):
        positions = (PositionTrace(bytes([t % 256, 1]), (t, 0), (2.5, 1.0)) for t in tokens)
        return Update(
            request.id,
            token_ids=tokens,
            text="".join(pieces),
            pieces=pieces,
            trace=tuple(positions) if request.trace else (),
            logprobs=logprobs_of(tokens, request.logprobs),
            **fields,
        )

    finish = replace(FINISH, logits_digest="d1935" if request.trace else None)
    scored = logprobs_of(request.prompt_ids[1:], request.prompt_logprobs)
    return [
        update((97,), ("a",), prompt_logprobs=scored),
        update((0xC3,), ("",)),
        update(
            (0xA9, 33, 256),
            ("é", "!", ""),
            accepted_drafts=2,
            accepted_text_length=2,
            finish=finish,
        ),
    ]


def logprobs_of(tokens, top):
    """Each token has -0.5 and is the best. The ids after it follow, each lower by 1."""
    if top is None:
        return ()
    return tuple(
        Logprob(token, -0.5, tuple(((token + i) % VOCAB_SIZE, -0.5 - i) for i in range(top)))
        for token in tokens
    )


def saying(text, tokens_per_round=1):
    """A script that writes `text`, a token for each byte, and then EOS."""

    def script(request):
        tokens = (*text.encode(), EOS_ID)
        pieces = (*(p for c in text for p in [""] * (len(c.encode()) - 1) + [c]), "")
        updates = [
            Update(
                request.id,
                token_ids=tokens[part],
                text="".join(pieces[part]),
                pieces=pieces[part],
                logprobs=logprobs_of(tokens[part], request.logprobs),
            )
            for start in range(0, len(tokens), tokens_per_round)
            for part in [slice(start, start + tokens_per_round)]
        ]
        finish = replace(FINISH, completion_tokens=len(tokens), matched_stop=EOS_ID)
        return [*updates[:-1], replace(updates[-1], finish=finish)]

    return script


def start_and_stall(request):
    return [Update(request.id, token_ids=(97,), text="a", pieces=("a",))]


def stay_queued(request):
    return []


class ScriptedReplica:
    """Meets each arrival with `script(request)`, and lets the test's thread add more."""

    def __init__(self, script=answer, context_length=CONTEXT_LENGTH, **rank):
        self.script = script
        self.info = ReplicaInfo(
            drafter_kind="model",
            width=4,
            tp=2,
            transport="shm",
            context_length=context_length,
            kv_cache_tokens=4096,
            max_running_requests=8,
            rank_cores=((0, 1), (2,)),
            rank=replace(RANK, **rank),
            widest=WIDEST,
        )
        self.arrivals = queue.Queue()
        self.cancellations = queue.Queue()
        self._rounds = asyncio.Queue()
        self._rebuilds = asyncio.Queue()
        self._loop = None

    async def send(self, arrivals, cancelled):
        self._loop = asyncio.get_running_loop()
        for request in arrivals:
            self._rounds.put_nowait(self.script(request))
            self.arrivals.put(request)
        for request_id in cancelled:
            self._rounds.put_nowait([Update(request_id, finish=ABORTED)])
            self.cancellations.put(request_id)

    async def receive(self):
        updates = await self._rounds.get()
        if isinstance(updates, Exception):
            raise updates
        return updates

    async def metrics(self):
        return METRICS

    def emit(self, updates_or_exception):
        """Makes `receive` return or raise it. A request must have arrived first."""
        self._loop.call_soon_threadsafe(self._rounds.put_nowait, updates_or_exception)

    async def rebuild(self, index):
        outcome = await self._rebuilds.get()
        if outcome:
            raise outcome
        self._rounds = asyncio.Queue()
        return self

    def finish_rebuild(self, exception=None):
        self._loop.call_soon_threadsafe(self._rebuilds.put_nowait, exception)

    def next_arrival(self):
        return self.arrivals.get(timeout=PATIENCE_SECONDS)

    def next_cancellation(self):
        return self.cancellations.get(timeout=PATIENCE_SECONDS)


@contextmanager
def _tiny_target(generation):
    """`generation` may also have `target`, with attributes that replace the target's."""
    replaced = generation.pop("target", {})
    generation["sampling"] = {
        key: generation.pop(key) for key in SAMPLING_OPTIONS if key in generation
    }
    with tempfile.TemporaryDirectory() as folder:
        target = SimpleNamespace(
            name="tiny/target",
            vision=None,
            stack=SimpleNamespace(is_recurrent=False, reach=None),
            why_no_vision="it has no vision tower",
            folder=save_byte_tokenizer(Path(folder)),
            config=SimpleNamespace(vocab_size=VOCAB_SIZE, model_type="llama"),
            generation=GenerationConfig(**{"eos_token_ids": frozenset({EOS_ID}), **generation}),
        )
        yield SimpleNamespace(**vars(target) | replaced)


@asynccontextmanager
async def scripted_service(replica, options=DEFAULT_SERVICE, template=None, **generation):
    """A `Service` on the test's own loop, with no listener."""
    with _tiny_target(generation) as target:
        tokenizer = load_tokenizer(target.folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    service = Service(
        SimpleNamespace(replicas=(replica,), rebuild=replica.rebuild, target=target),
        tokenizer,
        options,
    )
    async with ServerState().serving(service):
        yield service


@contextmanager
def scripted_engine(replica, on_start=lambda wait: None, **generation):
    """Makes `start_server` find `replica`, with the byte tokenizer, where it starts an engine."""
    with _tiny_target(generation) as target:

        def start_engine(options, progress, check, before_waiting):
            on_start(lambda: before_waiting(None))
            draft = SimpleNamespace(name="tiny/draft")
            return nullcontext(
                SimpleNamespace(
                    replicas=(replica,),
                    rebuild=replica.rebuild,
                    target=target,
                    draft=draft,
                    options=options,
                )
            )

        with mock.patch("truedraft_cluster.server.start_engine", start_engine):
            yield EngineOptions(model=target.name)


def connect(server, listen):
    """A client with the server's key. Under TLS a test brings its own, which knows the CA."""
    key = {"api_key": listen.api_keys[0]} if listen.api_keys and not listen.tls else {}
    return truedraft.Client(server.grpc_address, resume_timeout=0, **key)


@contextmanager
def scripted_server(replica=None, listen=ANY_PORTS, service=DEFAULT_SERVICE, **generation):
    """Yields `.server`, `.address`, `.replica` and a connected `.client`."""
    replica = replica or ScriptedReplica()
    with (
        scripted_engine(replica, **generation) as options,
        start_server(options, listen, service=service) as server,
        connect(server, listen) as client,
    ):
        yield SimpleNamespace(
            server=server, address=server.grpc_address, replica=replica, client=client
        )
