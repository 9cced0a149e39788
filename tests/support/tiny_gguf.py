"""GGUF files to read, change and write with the `gguf` package."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.tiny import EOS_ID, EOS_TOKEN

BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*(bytes_to_unicode()[byte] for byte in range(256)), EOS_TOKEN],
    "tokenizer.ggml.token_type": [1] * 256 + [3],
    "tokenizer.ggml.eos_token_id": EOS_ID,
}


@dataclass
class TinyGguf:
    """A tensor is an array, or a pair of its bytes by row and its GGML type."""

    architecture: str
    metadata: dict
    tensors: dict

    @staticmethod
    def read(file):
        reader = gguf.GGUFReader(file)
        metadata = {
            key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."
        }
        tensors = {
            each.name: (np.array(each.data), each.tensor_type)
            if each.data.dtype == np.uint8
            else np.array(each.data)
            for each in reader.tensors
        }
        return TinyGguf(metadata.pop("general.architecture"), metadata, tensors)

    def changed(self, keys=(), tensors=()):
        """Keys go under the architecture, unless they start with a dot. None removes an entry."""
        metadata = self.metadata | {
            key[1:] if key[0] == "." else f"{self.architecture}.{key}": value
            for key, value in dict(keys).items()
        }
        metadata, tensors = (
            {name: value for name, value in each.items() if value is not None}
            for each in (metadata, self.tensors | dict(tensors))
        )
        return TinyGguf(self.architecture, metadata, tensors)

    def renamed(self, rename):
        tensors = {rename(name): tensor for name, tensor in self.tensors.items()}
        return TinyGguf(self.architecture, self.metadata, tensors)

    def dequantized(self):
        coded = {name: each for name, each in self.tensors.items() if isinstance(each, tuple)}
        return self.changed(tensors={name: gguf.dequantize(*each) for name, each in coded.items()})

    def types(self):
        return {each[1].name for each in self.tensors.values() if isinstance(each, tuple)}

    def write(self, file):
        writer = gguf.GGUFWriter(file, self.architecture)
        for key, value in self.metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif key.endswith("ple.layer_multipliers"):
                kinds = gguf.GGUFValueType
                writer.add_key_value(key, value, kinds.ARRAY, kinds.UINT64)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(file)


def coded(values, kind="BF16"):
    return gguf.quantize(np.asarray(values), Type[kind]), Type[kind]
