"""Text to ids and back through a whole server, against the `tokenizers` library."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support import scripted
from tests.support.vocabularies import MIXED_TEXT, NAMES, tokenizer_folder
from tests.support.web import join_chunks, web_client
from truedraft_cluster.protocol.engine import Update
from truedraft_cluster.scheduler.sequence import Output
from truedraft_workers.config.checkpoint import GenerationConfig

# One byte-level tokenizer and one with SentencePiece's spaces stand for the others by default.
SAMPLE = ("smollm2", "llama2")
TOKENIZERS = [
    pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in NAMES
]


@pytest.fixture(scope="module", params=TOKENIZERS)
def served(request, tmp_path_factory):
    """`.complete(prompt, ids)` has the model answer with those ids."""
    folder = tokenizer_folder(request.param, tmp_path_factory.mktemp("tokenizer"))
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = SimpleNamespace(vocab_size=oracle.get_vocab_size(), model_type="llama")
    target = {"folder": folder, "config": config, "generation": GenerationConfig()}
    replica = scripted.ScriptedReplica(context_length=4096)

    def complete(prompt, ids, **body):
        replica.script = lambda asked: say(oracle, asked, ids)
        body |= {"prompt": prompt, "max_tokens": len(ids), "return_token_ids": True, "seed": 0}
        [choice] = web.complete(**body)["choices"]
        assert join_chunks(web.completion_chunks(**body)) == [choice]
        return choice

    with (
        scripted.scripted_server(replica, target=target) as running,
        web_client(running.server.http_address) as web,
    ):
        yield SimpleNamespace(oracle=oracle, complete=complete, client=running.client)


def say(tokenizer, request, ids):
    output, updates = Output(request, tokenizer, frozenset(), 0.0), []
    for token in ids:
        piece = output.push(token)
        updates.append(
            Update(
                request.id,
                token_ids=(token,),
                text=piece,
                pieces=(piece,),
                logprobs=scripted.logprobs_of([token], request.logprobs),
                finish=output.finish(output.reason) if output.reason else None,
            )
        )
    scored = scripted.logprobs_of(request.prompt_ids[1:], request.prompt_logprobs)
    return [replace(updates[0], prompt_logprobs=scored), *updates[1:]]


@given(text=MIXED_TEXT)
@example(text="Steps:\n\n1. Mix")
@example(text=" one")
@example(text=">>> add(1, 2)\n    3")
def test_ids_are_those_of_the_file(served, text):
    text += "."
    ids = served.oracle.encode(text).ids

    assert served.complete(text, [300])["prompt_token_ids"] == ids
    assert list(served.client.tokenize(text)) == ids


@given(first=MIXED_TEXT, second=MIXED_TEXT)
@example(first="", second=" two")
@example(first="🎉🎉", second="🎉 one")
@example(first="</s></s></s></s>", second=" two")
def test_prompt_plus_completion_is_the_text_of_the_joined_ids(served, first, second):
    oracle, prompt = served.oracle, "one" + first
    prompt_ids = oracle.encode(prompt).ids
    # Without its first token, SentencePiece's text may start with no space.
    for ids in (whole := oracle.encode(f"{second}. one", add_special_tokens=False).ids), whole[-1:]:
        completion = served.complete(prompt, ids)["text"]
        assert oracle.decode(prompt_ids) + completion == oracle.decode(prompt_ids + ids)


@given(text=MIXED_TEXT, data=st.data())
def test_an_echo_of_ids_is_their_text_wherever_they_are_cut(served, text, data):
    ids = served.oracle.encode(f"one{text}🎉 two.", add_special_tokens=False).ids
    cut = data.draw(st.integers(1, len(ids) - 1))

    choice = served.complete(ids[:cut], ids[cut:], echo=True, skip_special_tokens=False)

    assert choice["text"] == served.oracle.decode(ids, skip_special_tokens=False)


@given(prompt=MIXED_TEXT, answer=MIXED_TEXT, skip=st.booleans())
@example(prompt="a\x04b c\x04\x04! d", answer="e", skip=True)
@example(prompt="\x04 one \U00050000 two", answer="</s><|im_end|> two", skip=True)
def test_each_offset_points_at_its_token(served, prompt, answer, skip):
    oracle, prompt = served.oracle, f"{prompt} one"
    ids = oracle.encode(f"{answer} two", add_special_tokens=False).ids

    choice = served.complete(prompt, ids, echo=True, logprobs=0, skip_special_tokens=skip)

    text, logprobs = choice["text"], choice["logprobs"]
    offsets, all_ids = logprobs["text_offset"], choice["prompt_token_ids"] + ids
    assert offsets == sorted(offsets) and offsets[-len(ids)] == len(prompt)
    for id_, token, offset in zip(all_ids, logprobs["tokens"], offsets, strict=True):
        is_special = not oracle.decode([id_]) and token.strip()
        if not (is_special or token.startswith("bytes:")):
            # The tokenizer may have dropped a byte within it, or added the space before it.
            rest = "".join(c for c in text[offset:] if oracle.encode(c).ids)
            assert rest.startswith((token, token.removeprefix(" "))), (token, offset)
            assert token == " " or text[offset] in token[:2]


def test_offsets_follow_a_run_of_bad_bytes(served):
    oracle = served.oracle
    run = oracle.encode("é🎉\U00010348", add_special_tokens=False).ids[:-1]
    ids = run + oracle.encode("one two", add_special_tokens=False).ids

    choice = served.complete("one", ids, logprobs=0)

    assert choice["text"][choice["logprobs"]["text_offset"][-1] :] == " two"
