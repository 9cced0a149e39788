"""Checks greedy answers, from `truedraft generate --json`, against transformers in fp32.

transformers makes each prompt's ids for itself, and then scores our answer in one pass, so a
near-tie does not hide the tokens after it.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.local import MODEL
from truedraft_cli.prompts import Messages, read_prompts

CLEAR_MARGIN = 0.25
"""A gap between the two best logits that bf16 activations should not close."""


class Oracle:
    def __init__(self, name: str) -> None:
        self._sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        kinds: tuple[Any, Any] = (
            (transformers.AutoProcessor, transformers.AutoModelForImageTextToText)
            if self._sees
            else (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
        )
        self._processor = kinds[0].from_pretrained(name)
        self._model = kinds[1].from_pretrained(name, dtype=torch.float32)

    def inputs(self, content: str | Messages) -> Any:
        if isinstance(content, str):
            parts = [{"type": "text", "text": content}] if self._sees else content
            content = [{"role": "user", "content": parts}]
        return self._processor.apply_chat_template(
            content,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    @torch.no_grad()
    def logits(self, inputs: Any, answer: list[int]) -> torch.Tensor:
        """Those from which each token of the answer would be chosen."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], 1)
        whole = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        logits: torch.Tensor = self._model(**whole, logits_to_keep=len(answer)).logits[0]
        return logits[-len(answer) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    answers = [json.loads(line) for line in options.answers.open()]
    oracle, margins, equal = Oracle(options.model), [], []
    for prompt, answer in zip(read_prompts(options.prompts), answers, strict=True):
        inputs = oracle.inputs(prompt.content)
        if inputs["input_ids"][0].tolist() != answer["prompt_token_ids"]:
            sys.exit(prompt.locate("transformers gives it other ids"))
        best = oracle.logits(inputs, answer["token_ids"]).topk(2)
        margins.append(best.values[:, 0] - best.values[:, 1])
        equal.append(best.indices[:, 0] == torch.tensor(answer["token_ids"]))
    margin, agrees = torch.cat(margins), torch.cat(equal)
    clear = margin > CLEAR_MARGIN
    print(f"{len(answers)} prompts: {int(agrees.sum())} of {len(agrees)} tokens agree")
    print(f"At a margin over {CLEAR_MARGIN}: {int(agrees[clear].sum())} of {int(clear.sum())}")
    if not agrees.all():
        print(f"The widest margin at a disagreement is {margin[~agrees].max():.3f}")
    sys.exit(0 if agrees[clear].all() else 1)


if __name__ == "__main__":
    main()
