"""The shapes of a layer's tensors, and their division among ranks, which may be uneven."""

PANEL_COLUMNS = 32
"""The outputs in one panel of packed weights."""
BLOCK_DEPTH = 32
"""The inputs in one block of a panel."""

Shapes = dict[str, tuple[int, ...]]


def split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Consecutive ranges over `total`, as even as whole multiples of `unit` allow."""
    units = -(-total // unit)
    edges = [min(total, -(-units * part // parts) * unit) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def split_columns(total: int, parts: int) -> list[range]:
    """Shards of a linear layer's outputs, in whole panels of packed weights."""
    return split(total, parts, PANEL_COLUMNS)


def heads_read_by(heads: range, group: int) -> range:
    """The KV heads that these query heads read. Two ranks may need the same KV head."""
    return range(heads[0] // group, heads[-1] // group + 1) if heads else range(0)


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)


def columns_of(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def side_by_side(*widths: int, unit: int = PANEL_COLUMNS) -> list[range]:
    """The output columns of fused projections, each of which starts on a new panel."""
    spans = [range(0)]
    for width in widths:
        start = -(-spans[-1].stop // unit) * unit
        spans.append(range(start, start + width))
    return spans[1:]


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
