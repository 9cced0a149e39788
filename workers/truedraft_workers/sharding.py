"""How outputs are divided among ranks. Shards may be uneven, and empty."""

from truedraft_workers.checkpoint.types import DecoderConfig

PANEL_COLUMNS = 32


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Consecutive ranges over `total`, as even as whole multiples of `unit` allow."""
    units = -(-total // unit)
    edges = [min(total, -(-units * part // parts) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def split_columns(total: int, parts: int) -> list[range]:
    """Shards of a linear layer's outputs, in whole panels of packed weights."""
    return split(total, parts, PANEL_COLUMNS)


def split_heads(config: DecoderConfig, parts: int) -> list[range]:
    return split(config.num_attention_heads, parts)


def kv_heads_of(config: DecoderConfig, query_heads: range) -> range:
    """The KV heads that some query heads read. Two ranks may both hold one."""
    if not query_heads:
        return range(0)
    group = config.num_attention_heads // config.num_key_value_heads
    return range(query_heads[0] // group, query_heads[-1] // group + 1)
