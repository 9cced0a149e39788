"""MTP and EAGLE-3: networks that read a token paired with the hidden state that produced it.

For committed tokens that state is the target's. For a draft token it is what the network itself
gave at the parent, so each pass goes one level further.

A pair is cached in the slot of its token, and slot 0 stays empty. A page then depends only on the
tokens up to its end, like the target's, so the prefix cache needs no other keys. The newest state,
whose token is still to be read, waits beside its page, so a cache hit brings it along.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from truedraft_workers.config.drafter import Eagle3Config, MtpConfig
from truedraft_workers.config.kv_cache import DRAFT, PAGE_TOKENS
from truedraft_workers.config.sharding import split
from truedraft_workers.layers.batch import Batch, Feed, dummy_feed
from truedraft_workers.layers.decoder import Decoder, DecoderLayer, final_norm
from truedraft_workers.layers.gated_streams import StreamNorm
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.layers.linear import Linear, load_embedding, load_head
from truedraft_workers.layers.norm import RmsNorm, in_every_stream
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.plan import Step, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler
from truedraft_workers.spec_decode.drafter import add_nodes, expand_nodes, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verification

_FIRST_SLOT = 1

_Floats: TypeAlias = Any
"""An array of the back end's memory. States never come to the host."""


class Eagle3:
    """The EAGLE-3 network: one layer, whose attention reads a token's embedding beside a state."""

    def __init__(self, reader: ShardReader, eagle: Eagle3Config, target: Decoder) -> None:
        self.stack = reader.checkpoint.stack
        self.eagle = eagle
        self.embed_tokens = load_embedding(reader, eagle.vocabulary, target.embed_tokens)
        self.input_norm = RmsNorm.read(reader, "input_norm") if eagle.norm_before_fc else None
        normed_taps = range(eagle.tap_count if eagle.fc_norm else 0)
        self.fc_norm = [RmsNorm.read(reader, f"fc_norm.{tap}") for tap in normed_taps]
        self.fc = Linear(reader, "fc")
        self.hidden_norm = RmsNorm.read(reader, "layers.0.hidden_norm")
        self.layer = DecoderLayer(reader, "layers.0", self.stack.layers[0])
        self.norm = RmsNorm.read(reader, "norm")
        self.lm_head = load_head(reader, eagle.vocabulary, target.lm_head)

    def states_of(self, ops: Ops, tapped: Rows) -> Rows:
        """The target's tapped states, in the form that the network feeds back."""
        if self.input_norm:
            tapped = self.input_norm.forward(ops, tapped)
        if self.fc_norm:
            normed = ops.scratch("normed taps", tapped.count, tapped.width)
            for norm, tap in zip(self.fc_norm, split(tapped.width, len(self.fc_norm)), strict=True):
                norm.forward(ops, tapped.columns(tap), normed.columns(tap))
            tapped = normed
        states = ops.scratch("residual", tapped.count, self.fc.width)
        self.fc.forward(ops, tapped, states)
        return states

    def cache_only(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> None:
        pair, _ = self._pair(ops, states, batch)
        self.layer.cache_only(ops, pair, batch, cache.layers[0])

    def forward(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        """Each row's logits for the next token, and the state that goes with that token."""
        layer = self.layer
        pair, normed_states = self._pair(ops, states, batch)
        x = ops.scratch("residual", batch.rows, states.width)
        ops.select_rows(normed_states if self.eagle.norm_before_residual else states, None, x)
        layer.mixer.forward(ops, batch, cache.layers[0], pair, x, "add")
        layer.feed_forward(ops, x, batch)
        normed = self.norm.forward(ops, x)
        return self.lm_head.logits(ops, normed), normed if self.eagle.norm_output else x

    def _pair(self, ops: Ops, states: Rows, batch: Batch) -> tuple[Rows, Rows]:
        """The normed embeddings beside the normed states, and that second half alone."""
        pair = ops.scratch("pair", batch.rows, 2 * states.width)
        first, second = map(pair.columns, split(pair.width, 2))
        embedded = self.embed_tokens.embed(ops, batch.tokens, batch.rows)
        self.layer.to_mixer.norm.forward(ops, embedded, first)
        self.hidden_norm.forward(ops, states, second)
        return pair, second


class Mtp:
    """A multi-token prediction head: one more layer like the target's, for the token after next."""

    def __init__(self, reader: ShardReader, mtp: MtpConfig, target: Decoder) -> None:
        self.stack = reader.checkpoint.stack
        self._whole_streams = mtp.whole_streams
        self.embed_tokens = load_embedding(reader, mtp.vocabulary, target.embed_tokens)
        self.enorm = RmsNorm.read(reader, "enorm")
        self.hnorm = StreamNorm(reader, "hnorm")
        self._apart = mtp.whole_streams and not mtp.joined_projections
        if self._apart:
            self.e_proj, self.h_proj = Linear(reader, "e_proj"), Linear(reader, "h_proj")
        else:
            self.eh_proj = Linear(reader, "eh_proj")
        self.layer = DecoderLayer(reader, "layers.0", self.stack.layers[0])
        self.norm = final_norm(reader)
        self.lm_head = load_head(reader, mtp.vocabulary, target.lm_head)

    def states_of(self, ops: Ops, tapped: Rows) -> Rows:
        return tapped

    def cache_only(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> None:
        normed = self.layer.to_mixer.read(ops, self._combine(ops, states, batch))
        self.layer.cache_only(ops, normed, batch, cache.layers[0])

    def forward(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        x = self._combine(ops, states, batch)
        self.layer.forward(ops, x, batch, cache.layers[0])
        normed = self.norm.forward(ops, x)
        return self.lm_head.logits(ops, normed), x if self._whole_streams else normed

    def _combine(self, ops: Ops, states: Rows, batch: Batch) -> Rows:
        embedded = self.embed_tokens.embed(ops, batch.tokens, batch.rows)
        if self._apart:
            projected = self.e_proj.into(ops, self.enorm.forward(ops, embedded), "pair")
            x = in_every_stream(ops, projected, self.stack.stream_count)
            normed = self.hnorm.forward(ops, states)
            for stream in split(x.width, self.stack.stream_count):
                self.h_proj.forward(ops, normed.columns(stream), x.columns(stream), "add")
            return x
        pair = ops.scratch("pair", batch.rows, 2 * embedded.width)
        first, second = map(pair.columns, split(pair.width, 2))
        self.enorm.forward(ops, embedded, first)
        x = ops.scratch("streams" if self._whole_streams else "residual", batch.rows, states.width)
        for index, stream in enumerate(split(x.width, self.stack.stream_count)):
            self.hnorm.norms[index].forward(ops, states.columns(stream), second)
            self.eh_proj.forward(ops, pair, x.columns(stream))
        return x


class ChainDrafter:
    """Either network has one layer, so a pair's keys and values depend only on the pair."""

    def __init__(self, ops: Ops, network: Eagle3 | Mtp, tapped: Rows, limits: Limits) -> None:
        """`tapped` is where the target's pass leaves the states that the network asks for."""
        self.network = network
        self.cache = KvCache(ops, network.stack, limits, first_slot=_FIRST_SLOT)
        self._batch = batch = Batch(limits)
        self._kept_rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._take_states:
            kept = ops.scratch("kept", batch.rows, tapped.width)
            ops.select_rows(tapped, self._kept_rows, kept)
            true_states = network.states_of(ops, kept)
        states = ops.allocate(batch.rows, true_states.width)
        with ops.record() as self._cache_only:
            network.cache_only(ops, states, batch, self.cache)
        with ops.record() as program:
            self.logits, fed_back = network.forward(ops, states, batch, self.cache)
            self._sampler = Sampler(ops, program, self.logits, network.lm_head.own)
        self._whole_rows = WholeRows(ops, self.logits, network.lm_head.shards)
        self._memory = memory = ops.memory
        self._true_states = memory.array(true_states.tensor)
        self._states = memory.array(states.tensor)
        self._fed_back = memory.array(fed_back.tensor)
        self.waiting = memory.array(memory.zeros((limits.pages, states.width), torch.float32))
        """For each page, the state at the last position that it holds."""

    def propose(self, search: Search) -> None:
        given: dict[Node, _Floats] = {}

        def run(feed: Feed) -> list[list[Pick]]:
            choices = self._choices(feed)
            # Copy them, since logits processors run programs that share the scratch buffers.
            given.update(zip(nodes, self._memory.copy(self._fed_back[: len(nodes)]), strict=True))
            return choices

        while wanted := search.next_pass(chains=False):
            feed = Feed()
            asked = [(tree, node) for tree in wanted for node in wanted[tree]]
            nodes = [node for _, node in asked]
            for tree in wanted:
                step = tree.step
                (root,) = feed.add_sequence(state_of(step).pages, step.end - 1, [tree.root.token])
                if tree.root in given:
                    feed.mark_cached(root)
                add_nodes(feed, tree, root, wanted[tree])
            for row, (tree, node) in enumerate(asked):
                self._states[row] = given[node.parent] if node.parent else self._newest(tree.step)
            expand_nodes(search, feed, asked, run, self._whole_rows)

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        """Overwrites the accepted drafts too, since they were cached with the network's states."""
        kept_rows = [row for verified in verifications for row in verified.kept_rows]
        self._kept_rows.numpy()[: len(kept_rows)] = kept_rows
        self._batch.rows.set(len(kept_rows))
        self._take_states.run()
        feed, lengths, first = Feed(), [], 0
        for tree, verified in zip(trees, verifications, strict=True):
            count = len(verified.kept_rows)
            self._add_pairs(feed, tree, verified, self._true_states[first : first + count])
            lengths.append(tree.step.target.length + count)
            first += count
        if feed.tokens:
            self._batch.load(feed)
            self._cache_only.run()
        return lengths

    def run_dummy_pass(self, rows: int) -> None:
        self._states[:rows] = 1.0
        self._choices(dummy_feed(rows, _FIRST_SLOT))

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {DRAFT: [*self.cache.pages, self.waiting]}

    def _choices(self, feed: Feed) -> list[list[Pick]]:
        self._batch.load(feed)
        return self._sampler.run(feed.samplings)

    def _newest(self, step: Step) -> _Floats:
        state = state_of(step)
        return self.waiting[state.pages[(state.length - 1) // PAGE_TOKENS]]

    def _add_pairs(self, feed: Feed, tree: Tree, verified: Verification, states: _Floats) -> None:
        """`states` are those of the newly committed positions. Each goes with the next token."""
        step, pages = tree.step, state_of(tree.step).pages
        start = step.target.length
        if state_of(step).length != start:
            raise ValueError("an MTP or EAGLE-3 drafter's context must be as long as the target's")
        tokens = (*step.tokens_from(start), *verified.tokens)[: len(states)]
        # A root that was expanded is already cached, with the target's state.
        if start >= _FIRST_SLOT and tree.root.choices is None:
            rows = feed.add_sequence(pages, start, tokens)
            self._states[rows.start] = self._newest(step)
            rows = rows[1:]
        else:
            rows = feed.add_sequence(pages, start + 1, tokens[1:])
        self._states[rows.start : rows.stop] = states[:-1]
        end = start + len(states)
        for page in range(start // PAGE_TOKENS, pages_for(end)):
            self.waiting[pages[page]] = states[min(end, (page + 1) * PAGE_TOKENS) - 1 - start]
