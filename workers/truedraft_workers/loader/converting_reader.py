"""Reads tensors whose rows or values a converter has changed."""

import torch

from truedraft_workers.config.checkpoint import TensorInfo
from truedraft_workers.loader.conversions import original_values, stored_places
from truedraft_workers.loader.reader import ShardReader, read_rows
from truedraft_workers.utils.startup import SetupError


class ConvertingReader(ShardReader):
    def _read_stored(self, info: TensorInfo, rows: range) -> torch.Tensor:
        if info.conversion and info.conversion.inputs:
            raise SetupError(f"{info.stored_as} has reordered inputs, which is not supported")
        if info.conversion and info.conversion.rows and rows:
            places = stored_places(info.conversion.rows, rows)
            span = range(int(places.min()), int(places.max()) + 1)
            values = read_rows(info, span)[places - span.start]
        else:
            values = read_rows(info, rows)
        self.bytes_read += values.nbytes
        return original_values(info, rows, values)
