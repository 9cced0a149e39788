"""llama.cpp's own converter and quantizer, from the folder that TRUEDRAFT_PEERS names.

The converter needs its own copy of the `gguf` package, so it runs in another process: this module.
That process imports torch once, and forks for each checkpoint.
"""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from benchmarks.peers.common import Folder


class LlamaCpp:
    def __init__(self):
        if "TRUEDRAFT_PEERS" not in os.environ:
            pytest.skip("TRUEDRAFT_PEERS names no folder with llama.cpp")
        self._folder = folder = Folder(Path(os.environ["TRUEDRAFT_PEERS"]))
        script = next(folder.llama.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
        paths = script.parent, script.parent / "gguf-py", folder.llama / "converter-packages"
        self._converter = subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, paths)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
        )

    def convert(self, folder, out, *options, outtype="bf16"):
        arguments = [folder, "--outfile", out, "--outtype", outtype, *options]
        print(json.dumps(list(map(str, arguments))), file=self._converter.stdin, flush=True)
        error = json.loads(self._converter.stdout.readline())
        assert not error, error
        return out

    def quantize(self, file, kind):
        out = file.with_suffix(f".{kind}.gguf")
        program = self._folder.llama_program("llama-quantize")
        done = subprocess.run([program, file, out, kind, "1"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return out

    def close(self):
        self._converter.communicate()


def _serve():
    sys.path[:0] = sys.argv[1:]
    import logging

    import convert_hf_to_gguf
    from conversion import TextModel, get_model_class
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    logging.disable(logging.WARNING)
    # It knows tokenizers by a hash of their output, and expects some to have certain tokens.
    AutoTokenizer.from_pretrained = PreTrainedTokenizerFast.from_pretrained
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name in ("Dots3Note", "Phi3", "Glm4", "Glm4Moe", "Gemma2", "Gemma4", "Gemma4Assistant"):
        get_model_class(f"{name}ForCausalLM").set_vocab = TextModel.set_vocab
    for line in sys.stdin:
        if os.fork() == 0:
            sys.argv[1:], error = json.loads(line), None
            try:
                with open(os.devnull, "w") as quiet, contextlib.redirect_stderr(quiet):
                    convert_hf_to_gguf.main()
            except BaseException:
                error = traceback.format_exc()
            print(json.dumps(error), flush=True)
            os._exit(0)
        if os.wait()[1]:
            print(json.dumps("the converter was killed"), flush=True)


if __name__ == "__main__":
    _serve()
