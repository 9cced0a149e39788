"""The C++ extension. `csrc/ops.h` and `csrc/ops/` describe the operands. Address 0 is none."""

import enum
from collections.abc import Sequence

MAX_HEAD_DIM: int
MAX_LATENT_DIM: int
MAX_EXPERTS: int
MAX_STREAMS: int
MAX_TAPS: int
UNLIMITED: int
PICK_CHOICES: int
TOP_LOGPROBS: int
CANDIDATE_BYTES: int
PROBE_FLOPS: int

def amx_obstacle() -> str: ...
def kernel_sets() -> list[str]: ...

class Format(enum.Enum):
    bf16 = 0
    f16 = 1
    f32 = 2
    int8 = 3
    int4 = 4
    fp8 = 5
    mxfp4 = 6

class Scoring(enum.Enum):
    softmax = 0
    sigmoid = 1
    sqrt_softplus = 2

class Epilogue(enum.Enum):
    store = 0
    add = 1
    swiglu = 2

class Rows:
    def __init__(self, data: int, stride: int, columns: int, count: int, /) -> None: ...

class Packed:
    def __init__(self, data: int, format: Format, panels: int, blocks: int, /) -> None: ...

class Layout:
    def __init__(
        self, position: int, slot: int, parent: int, visible: int, table: int, pages: int, /
    ) -> None: ...

class Window:
    def __init__(self, behind: int, ahead: int, anchored: bool, /) -> None: ...

class KvPages:
    def __init__(
        self, data: int, format: Format, heads: int, head_dim: int, first_slot: int, /
    ) -> None: ...

class Matmul:
    def __init__(
        self,
        x: Rows,
        weight: Packed,
        bias: int,
        epilogue: Epilogue,
        round_to_bf16: bool,
        staging: int,
        out: Rows,
        limit: float,
        /,
    ) -> None: ...

class Routes:
    def __init__(
        self,
        chosen: int,
        experts: int,
        weights: int,
        places: int,
        rows: int,
        starts: int,
        count: int,
        /,
    ) -> None: ...

class RowPages:
    def __init__(
        self, data: int, format: Format, width: int, every: int, pages: int, first_slot: int, /
    ) -> None: ...

class Entries:
    def __init__(self, in_place: RowPages, displaced: RowPages, /) -> None: ...

class Selection:
    def __init__(self, indices: int, size: int, /) -> None: ...

class States:
    def __init__(
        self, data: int, slot_floats: int, source: int, keep: int, snapshot: int, /
    ) -> None: ...

class ThreadPool:
    def __init__(self, cores: Sequence[int], spin: bool, /) -> None: ...

class SharedGroup:
    def __init__(self, path: str, index: int, size: int, timeout_seconds: int, /) -> None: ...
    def failed(self) -> bool: ...
    def leave(self) -> None: ...

class Program:
    def __init__(self, pool: ThreadPool, kernel_set: str, /) -> None: ...
    def run(self) -> None: ...
    def all_gather(self, group: SharedGroup, x: Rows, edges: Sequence[int], /) -> None: ...
    def matmul(self, product: Matmul, /) -> None: ...
    quantized_matmul = matmul
    def grouped_matmul(self, product: Matmul, groups: int, starts: int, picks: int, /) -> None: ...
    quantized_grouped_matmul = grouped_matmul
    def route(
        self,
        logits: Rows,
        scoring: Scoring,
        bias: int,
        groups: int,
        kept_groups: int,
        by_token: int,
        table_tokens: int,
        tokens: int,
        normalized: bool,
        scale: float,
        routes: Routes,
        /,
    ) -> None: ...
    def mix_experts(
        self, placed: Rows, routes: Routes, epilogue: Epilogue, out: Rows, /
    ) -> None: ...
    def quantize(self, source: Packed, format: Format, out: int, /) -> None: ...
    def rms_norm(
        self,
        x: Rows,
        size: int,
        weight: int,
        bias: int,
        eps: float,
        epilogue: Epilogue,
        out: Rows,
        /,
    ) -> None: ...
    def gate(self, x: Rows, gates: Rows, silu: bool, epilogue: Epilogue, out: Rows, /) -> None: ...
    def embed(
        self, tokens: int, table: Packed, first_id: int, ids: int, scale: float, out: Rows, /
    ) -> None: ...
    def merge_owned(self, x: Rows, out: Rows, /) -> None: ...
    def select_rows(self, x: Rows, indices: int, out: Rows, /) -> None: ...
    def select_columns(self, x: Rows, indices: int, out: Rows, /) -> None: ...
    def convolve(
        self,
        x: Rows,
        base: int,
        taps: int,
        dynamic: Rows,
        layout: Layout,
        epilogue: Epilogue,
        out: Rows,
        /,
    ) -> None: ...
    def rope_angles(self, positions: int, back: int, frequencies: int, out: Rows, /) -> None: ...
    def rope_and_cache(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        q_norm: int,
        k_norm: int,
        eps: float,
        angles: Rows,
        layout: Layout,
        cache: KvPages,
        /,
    ) -> None: ...
    def attention(
        self,
        q: Rows,
        layout: Layout,
        window: Window,
        cache: KvPages,
        group: int,
        group_offset: int,
        scale: float,
        partials: int,
        partials_size: int,
        out: Rows,
        /,
    ) -> None: ...
    def rotate_pairs(
        self, x: Rows, head_dim: int, offset: int, angles: Rows, backwards: bool, /
    ) -> None: ...
    def store_rows(self, x: Rows, layout: Layout, cache: RowPages, /) -> None: ...
    def compress(
        self, tokens: RowPages, layout: Layout, ratio: int, overlap: bool, bias: int, out: Rows, /
    ) -> None: ...
    def select_entries(
        self,
        q: Rows,
        weights: Rows,
        layout: Layout,
        entries: Entries,
        scores: int,
        most_entries: int,
        selection: Selection,
        /,
    ) -> None: ...
    def latent_attention(
        self,
        q: Rows,
        heads: int,
        layout: Layout,
        entries: Entries,
        selection: Selection,
        recent: RowPages,
        window: Window,
        sinks: int,
        scale: float,
        out: Rows,
        /,
    ) -> None: ...
    def convolve_history(
        self, x: Rows, weights: int, taps: int, layout: Layout, states: States, out: Rows, /
    ) -> None: ...
    def delta_rule(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        a: Rows,
        b: Rows,
        a_log: int,
        dt_bias: int,
        key_dim: int,
        group: int,
        group_offset: int,
        layout: Layout,
        states: States,
        out: Rows,
        /,
    ) -> None: ...
    def stream_weights(
        self, x: Rows, scales: int, base: int, streams: int, iterations: int, eps: float, /
    ) -> None: ...
    def blend_streams(
        self, x: Rows, streams: int, mix: Rows, update: Rows, gains: Rows, out: Rows, /
    ) -> None: ...
    def soft_cap(self, x: Rows, multiplier: float, cap: float, /) -> None: ...
    def rescore(self, kept: Rows, a: Rows, b: Rows, table: Packed, logits: Rows, /) -> None: ...
    def pick(
        self, logits: Rows, first_id: int, temperature: int, noise_key: int, out: Rows, /
    ) -> None: ...
    def likeliest(self, logits: Rows, out: Rows, /) -> None: ...
    def shape(self, logits: Rows, shapings: int, work: int, out: Rows, /) -> None: ...
    def read_memory(self, data: int, size: int, streams: int, prefetch_bytes: int, /) -> None: ...
    def arithmetic(self, steps: int, /) -> None: ...
