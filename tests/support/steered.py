"""Servers that record what their engine reads and writes, or make it write what a test wants."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

from transformers import AutoTokenizer

from tests.support import inprocess
from tests.support.tiny import tiny_model
from truedraft_cluster.config import ServiceOptions
from truedraft_workers.utils.llguidance import load_vocabulary, new_matcher


@dataclass
class Turn:
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...] = ()
    text: str = ""
    cached_tokens: int = 0


@contextmanager
def recorded_server(model, rewrite=lambda request: request, **options):
    """An `inprocess_server` with `.turns`, one for each request that has reached the engine."""
    turns, by_request = [], {}

    class RecordingReplica(inprocess.LocalReplica):
        async def send(self, arrivals, cancelled):
            for request in arrivals:
                by_request[request.id] = Turn(request.prompt_ids)
                turns.append(by_request[request.id])
            await super().send([rewrite(request) for request in arrivals], cancelled)

        async def receive(self):
            updates = await super().receive()
            for update in updates:
                turn = by_request[update.request_id]
                turn.token_ids += update.token_ids
                turn.text += update.text
                if update.finish:
                    turn.cached_tokens = update.finish.cached_tokens
            return updates

    with (
        mock.patch.object(inprocess, "LocalReplica", RecordingReplica),
        inprocess.inprocess_server(model, **options) as served,
    ):
        served.turns = turns
        yield served


@contextmanager
def steered_server(folder, tokenizer_name, model_name, context_length):
    """A tiny model with a published tokenizer and template, so its cache hits are the real model's.

    Yields `.address` for HTTP, `.turns`, `.tokenizer`, and a `.script` for the test to set.
    `script(prompt)` gives replies, and a grammar of single tokens makes the model write the first
    that the request's own grammar allows, or else nothing.
    """
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, clean_up_tokenization_spaces=False)
    eos, size = tokenizer.eos_token_id, len(tokenizer)
    geometry = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny_model(
        vocab_size=size, eos_token_id=eos, max_position_embeddings=context_length, **geometry
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    vocabulary = load_vocabulary(tokenizer.backend_tokenizer.to_str(), size, [eos])
    steered = SimpleNamespace(tokenizer=tokenizer, script=None)

    def steer(request):
        for reply in steered.script(tokenizer.decode(request.prompt_ids)):
            ids = [*tokenizer.encode(reply, add_special_tokens=False), eos]
            if not request.grammar or new_matcher(vocabulary, request.grammar).consume_tokens(ids):
                break
        else:
            ids = [eos]
        return replace(request, grammar="start: " + " ".join(f"<[{id_}]>" for id_ in ids))

    service = ServiceOptions(model_name=model_name)
    with recorded_server(folder, steer, service=service, kv_cache_tokens=context_length) as served:
        steered.address, steered.turns = served.server.http_address, served.turns
        yield steered
