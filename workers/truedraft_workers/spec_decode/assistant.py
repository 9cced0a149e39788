"""Gemma 4's assistant: a small MTP network whose layers read the target's own KV cache.

It caches nothing. Every draft of a round asks its queries from the position of the newest token,
and sees only the tokens before that one. The drafts before it reach it through the fed-back state.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from truedraft_workers.config.attention import AttentionConfig, Window
from truedraft_workers.config.kv_cache import DRAFT, PAGE_TOKENS
from truedraft_workers.config.sharding import split
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Batch, Feed, dummy_feed
from truedraft_workers.layers.decoder import Decoder, DecoderLayer
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.layers.linear import Linear, Vocabulary
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.plan import Step, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler
from truedraft_workers.spec_decode.drafter import expand_nodes, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verification


class Assistant:
    def __init__(self, reader: ShardReader, target: Decoder) -> None:
        self.target, self.layers, self._kv_layers = target, [], []
        for index, layer in enumerate(reader.checkpoint.stack.layers):
            assert isinstance(layer.mixer, AttentionConfig)
            kv_layer = target.stack.last_cache_for(layer.mixer)
            assert kv_layer is not None
            owner = target.stack.layers[kv_layer].mixer
            assert isinstance(owner, AttentionConfig)
            mixer = replace(layer.mixer, window=_window(owner.window), owner_heads=owner.heads)
            self.layers.append(
                DecoderLayer(reader, f"model.layers.{index}", replace(layer, mixer=mixer))
            )
            self._kv_layers.append(kv_layer)
        self.pre_projection = Linear(reader, "pre_projection")
        self.norm = RmsNorm.read(reader, "model.norm")
        self.post_projection = Linear(reader, "post_projection")
        self.lm_head = Vocabulary(reader, "model.embed_tokens")

    def forward(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        """Each row's logits for the next token, and the state that goes with that token."""
        pair = ops.scratch("pair", batch.rows, 2 * states.width)
        first, second = map(pair.columns, split(pair.width, 2))
        ops.select_rows(self.target.embed(ops, batch), None, first)
        ops.select_rows(states, None, second)
        x = self.pre_projection.into(ops, pair, "residual")
        for layer, kv_layer in zip(self.layers, self._kv_layers, strict=True):
            layer.forward(ops, x, batch, cache.layers[kv_layer])
            layer.finish(ops, x)
        normed = self.norm.forward(ops, x)
        return self.lm_head.logits(ops, normed), self.post_projection.into(ops, normed, "fed back")


class _LookingBack(Batch):
    """A row sits on the last cached token, so that it sees no empty slot, and turns as the next."""

    def rope_angles(self, ops: Ops, frequencies: torch.Tensor, out: Rows, back: int = 0) -> None:
        super().rope_angles(ops, frequencies, out, back - 1)


def _window(targets: Window) -> Window:
    """The tokens that the newest one will see in the target, whose pages the target still holds."""
    return Window(None if targets.behind is None else max(targets.behind - 1, 0))


class AssistantDrafter:
    """As for an MTP head, the newest state waits beside its page, so a cache hit brings it."""

    def __init__(self, target: ModelRunner, network: Assistant, limits: Limits) -> None:
        """`limits` are the drafter's, whose pages hold only those states."""
        ops, hidden = target.ops, target.tapped.width
        self.network = network
        self._batch = batch = _LookingBack(target.limits)
        states = ops.allocate(batch.rows, hidden)
        with ops.record() as program:
            self.logits, fed_back = network.forward(ops, states, batch, target.cache)
            self._sampler = Sampler(ops, program, self.logits, network.lm_head.own)
        self._whole_rows = WholeRows(ops, self.logits, network.lm_head.shards)
        self._memory = memory = ops.memory
        self._tapped, self._states, self._fed_back = (
            memory.array(each.tensor) for each in (target.tapped, states, fed_back)
        )
        self.waiting = memory.array(memory.zeros((limits.pages, hidden), torch.float32))
        """For each page, the target's state at the last position that it holds."""

    def propose(self, search: Search) -> None:
        given: dict[Node, Any] = {}

        def run(feed: Feed) -> list[list[Pick]]:
            choices = self._choices(feed)
            # Copy them, since logits processors run programs that share the scratch buffers.
            given.update(zip(nodes, self._memory.copy(self._fed_back[: len(nodes)]), strict=True))
            return choices

        for tree in search.trees:
            tree.waits = tree.step.target.length == 0
        while wanted := search.next_pass(chains=False):
            feed = Feed()
            asked = [(tree, node) for tree in wanted for node in wanted[tree]]
            nodes = [node for _, node in asked]
            for tree in wanted:
                _add_rows(feed, tree, wanted[tree])
            for row, (tree, node) in enumerate(asked):
                self._states[row] = given[node.parent] if node.parent else self._newest(tree.step)
            expand_nodes(search, feed, asked, run, self._whole_rows)

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        lengths = []
        for tree, verified in zip(trees, verifications, strict=True):
            start, pages = tree.step.target.length, state_of(tree.step).pages
            end = start + len(verified.kept_rows)
            for page in range(start // PAGE_TOKENS, pages_for(end)):
                row = verified.kept_rows[min(end, (page + 1) * PAGE_TOKENS) - 1 - start]
                self.waiting[pages[page]] = self._tapped[row]
            lengths.append(end)
        return lengths

    def run_dummy_pass(self, rows: int) -> None:
        self._states[:rows] = 1.0
        self._choices(dummy_feed(rows))

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {DRAFT: [self.waiting]}

    def _choices(self, feed: Feed) -> list[list[Pick]]:
        self._batch.load(feed)
        return self._sampler.run(feed.samplings)

    def _newest(self, step: Step) -> Any:
        return self.waiting[state_of(step).pages[(step.target.length - 1) // PAGE_TOKENS]]


def _add_rows(feed: Feed, tree: Tree, nodes: Sequence[Node]) -> None:
    """All of a tree's rows have one place, and none sees another."""
    step = tree.step
    (first,) = feed.resume(step.target, step.target.length - 1, [nodes[0].token])
    feed.tokens += [node.token for node in nodes[1:]]
    for column in (feed.position, feed.slot, feed.parent, feed.visible, feed.table):
        column.extend([column[first]] * (len(nodes) - 1))
    for row, node in enumerate(nodes, first):
        feed.add_output(row, tree.processor.first_sampling(node.depth), step.end + node.depth)
