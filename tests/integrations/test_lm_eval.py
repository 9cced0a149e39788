"""lm-evaluation-harness follows its recipe on three small tasks, and gets transformers' numbers."""

import json

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from tests.support.clients import MODEL, Recipe, user_of
from tests.support.inprocess import inprocess_server
from tests.support.logits import load_reference, reference_logits
from truedraft_cluster.config import ServiceOptions

pytestmark = pytest.mark.full

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [
    {"question": "The capital of France is", "choices": ["Paris", "a naïve idea 🎉"], "label": 0},
    {"question": "One, two, three,", "choices": ["purple", "four, five"], "label": 1},
    {"question": "Grüße aus", "choices": ["Berlin", "東京"], "label": 0},
]
STOP, MAX_TOKENS = ".", 8
TASKS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": [STOP], "max_gen_toks": MAX_TOKENS, "temperature": 0},
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}


@pytest.fixture(scope="module")
def address():
    options = {"dtype": "float32", "draft": "lookup", "kv_cache_tokens": 2048}
    service = ServiceOptions(model_name=MODEL)
    with inprocess_server(SMALL, context_length=2048, service=service, **options) as served:
        yield served.server.http_address


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


class Oracle:
    def __init__(self):
        self.tokenizer, self._model = AutoTokenizer.from_pretrained(SMALL), load_reference(SMALL)

    def score(self, context, continuation):
        """The log-likelihood, and whether greedy decoding would write the continuation."""
        start = self.tokenizer.encode(context)
        ids = self.tokenizer.encode(context + continuation)
        logits = reference_logits(self._model, ids, len(ids) - len(start))
        wanted = torch.tensor(ids[len(start) :])
        total = float(logits.log_softmax(1).gather(1, wanted[:, None]).sum())
        return pytest.approx(total, abs=1e-3), logits.argmax(1).equal(wanted)

    def write(self, context):
        ids = torch.tensor([self.tokenizer.encode(context)])
        [output] = self._model.generate(ids, max_new_tokens=MAX_TOKENS, do_sample=False)
        text = self.tokenizer.decode(output[ids.shape[1] :], skip_special_tokens=True)
        return text.partition(STOP)[0]


def evaluate(user, more_model_args="", *flags):
    """Returns each task's requests, as pairs of their arguments and what the harness received."""
    (user.work / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in DOCUMENTS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    for name, task in TASKS.items():
        task = {"task": name, "test_split": "test", "doc_to_text": "question", **data, **task}
        (user.work / f"{name}.yaml").write_text(yaml.dump(task))
    [command] = Recipe("lm-evaluation-harness").commands
    command[command.index("--tasks") + 1] = ",".join(TASKS)
    command[command.index("--model_args") + 1] += more_model_args
    user.run(*command, "--include_path=.", "--log_samples", "--output_path=out", *flags)

    def requests_of(task):
        [path] = user.work.glob(f"out/*/samples_{task}_*.jsonl")
        samples = [json.loads(line) for line in path.read_text().splitlines()]
        assert len(samples) == len(DOCUMENTS)
        return [
            (list(arguments.values()), answer)
            for sample in samples
            for arguments, [answer] in zip(
                sample["arguments"].values(), sample["resps"], strict=True
            )
        ]

    return {task: requests_of(task) for task in TASKS}


@pytest.mark.parametrize("as_chat", [False, True], ids=["our-tokenizer", "chat-template"])
def test_scores_and_texts_are_those_of_transformers(address, oracle, as_chat, tmp_path):
    with user_of(address, tmp_path) as user:
        if as_chat:
            oracle.tokenizer.save_pretrained(user.work / "tokenizer")
            own = ",tokenizer_backend=huggingface,tokenizer=./tokenizer"
            requests = evaluate(user, own, "--apply_chat_template")
        else:
            requests = evaluate(user)
    for (context, continuation), (total, is_greedy) in requests["choosing"]:
        assert ("<|im_start|>" in context) == as_chat
        # The harness moves whitespace from the end of the context to the continuation.
        stem = context.rstrip()
        expected = oracle.score(stem, context[len(stem) :] + continuation)
        assert (float(total), is_greedy == "True") == expected
    for (context, _), text in requests["writing"]:
        assert text == oracle.write(context)
    for (text,), total in requests["perplexity"]:
        assert float(total) == oracle.score(oracle.tokenizer.bos_token, text)[0]
