"""Runs requests on a real coordinator, over any ranks."""

from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models

from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.scheduler.coordinator import Coordinator
from truedraft_workers.protocol.sampling_params import SamplingParams


def byte_tokenizer():
    """Ids 0 to 255 are the bytes, and 256 is a special token."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + index): byte for index, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def make_request(name, prompt_ids, max_tokens, *, temperature=0.0, seed=0, trace=True, **fields):
    fields.setdefault("sampling", SamplingParams(temperature, seed))
    return EngineRequest(str(name), tuple(prompt_ids), max_tokens, trace=trace, **fields)


def make_coordinator(ranks, limits, *, has_drafter, eos=(), **options):
    return Coordinator(ranks, limits, byte_tokenizer(), frozenset(eos), has_drafter, **options)


def pools_of(drafter):
    """The keywords of `make_coordinator` for a kind of drafter."""
    lockstep = drafter in ("dflash", "mtp", "eagle3")
    return {"has_drafter": lockstep or drafter == "model", "lockstep": lockstep}


@dataclass
class Output:
    """The updates of one request."""

    updates: list = field(default_factory=list)

    def joined(self, name):
        return tuple(item for update in self.updates for item in getattr(update, name))

    @property
    def token_ids(self):
        return self.joined("token_ids")

    @property
    def text(self):
        return "".join(update.text for update in self.updates)

    @property
    def trace(self):
        return self.joined("trace")

    @property
    def finish(self):
        return self.updates[-1].finish

    @property
    def error(self):
        return self.updates[-1].error

    @property
    def answer(self):
        """Everything that speculation, batching, caching and preemption must leave alone."""
        finish = self.finish
        ending = finish.reason, finish.matched_stop, finish.completion_tokens, finish.logits_digest
        names = "token_ids", "pieces", "logprobs", "prompt_logprobs", "trace"
        return self.text, *ending, *map(self.joined, names)


def run_requests(coordinator, requests):
    """Runs until idle, checks that every page is back, and returns each request's `Output`."""
    outputs = {request.id: Output() for request in requests}
    coordinator.send(requests)
    while not coordinator.idle:
        coordinator.wait_for_work()
        for update in coordinator.run_round():
            outputs.setdefault(update.request_id, Output()).updates.append(update)
    assert_no_page_in_use(coordinator)
    return [outputs[request.id] for request in requests]


def assert_no_page_in_use(coordinator):
    assert [pool.used for pool in coordinator.pools.values()] == [0] * len(coordinator.pools)
    assert coordinator.audit() == []


def metric(coordinator, name, **labels):
    return coordinator.metrics.registry.get_sample_value(f"truedraft_{name}", labels)
