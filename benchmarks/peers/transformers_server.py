"""Serves transformers' `generate` as streamed OpenAI completions, one request at a time."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from benchmarks.peers import completions
from benchmarks.peers.completions import Answer, Json, Send


class Streamer(BaseStreamer):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._saw_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self._saw_prompt:
            self._answer.add(value.flatten().tolist())
        self._saw_prompt = True

    def end(self) -> None:
        """Nothing is held back."""


class Server(completions.Server):
    def __init__(self, options: argparse.Namespace) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        self.model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        self.speculation: Json = {}
        if options.assistant:
            dtype = options.assistant_dtype or options.dtype
            assistant: Any = AutoModelForCausalLM.from_pretrained(options.assistant, dtype=dtype)
            assistant.generation_config.num_assistant_tokens = options.assistant_tokens
            assistant.generation_config.assistant_confidence_threshold = options.confidence
            self.speculation = {"assistant_model": assistant}
        elif options.lookup_tokens:
            self.speculation = {
                "prompt_lookup_num_tokens": options.lookup_tokens,
                "max_matching_ngram_size": options.lookup_match,
            }
        super().__init__(options)

    def tokenize(self, prompt: str | list[Json]) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt)["input_ids"])
        encoded = self.tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])

    def generate(self, request: Json, prompt: list[int], send: Send) -> Answer:
        eos = self.model.generation_config.eos_token_id
        stops = [] if request.get("ignore_eos") else eos if isinstance(eos, list) else [eos]
        sampling: Json = {"do_sample": False}
        if temperature := float(request.get("temperature", 1)):
            top_p = request.get("top_p", 1.0)
            sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": top_p}
        if request.get("seed") is not None:
            torch.manual_seed(request["seed"])
        answer = Answer(self.tokenizer.backend_tokenizer, request["max_tokens"], stops, send)
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=request["max_tokens"],
                # Left unset, the checkpoint's own would apply, so name one that never comes.
                eos_token_id=stops or [self.model.config.vocab_size],
                streamer=Streamer(answer),
                **sampling,
                **self.speculation,
            )
        return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    completions.add_options(parser)
    parser.add_argument("--dtype", default="bfloat16")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--assistant", help="the drafter's folder")
    kind.add_argument("--lookup-tokens", type=int, help="tokens that prompt lookup drafts")
    parser.add_argument("--assistant-dtype", help="default: the target's")
    parser.add_argument("--assistant-tokens", type=int, default=20, help="the longest draft")
    parser.add_argument("--confidence", type=float, default=0.4, help="drafting stops below it")
    parser.add_argument("--lookup-match", type=int, default=2, help="the longest n-gram to match")
    Server(parser.parse_args()).serve_forever()


if __name__ == "__main__":
    main()
