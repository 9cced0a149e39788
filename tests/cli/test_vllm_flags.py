"""What `serve` makes of a launch line of vLLM."""

import shlex

import pytest


@pytest.fixture
def serve(truedraft, launches):
    return lambda line: truedraft("serve", *shlex.split(line)).errors


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32K -tp 2 -dp 3", "--context-length 32768 --tp 2 --replicas 3"),
        (
            "--max_model_len=25.6k --max_num_seqs 4",
            "--context-length 25600 --max-running-requests 4",
        ),
        ("--max-model-len -1 --kv-cache-dtype auto --pipeline-parallel-size 1", ""),
        (
            "--max-num-batched-tokens 2k --disable-log-stats",
            "--prefill-chunk 2000 --log-interval 0",
        ),
        ("--gpu-memory-utilization 0.5", "--memory-fraction 0.5"),
        ("--no-enable-prefix-caching --enable-log-requests", "--no-prefix-cache --log-requests"),
        ("--ssl-certfile C --ssl-keyfile K", "--tls-cert C --tls-key K"),
        ("--tool-call-parser llama3_json", "--tool-format llama3"),
        ("--reasoning-parser openai_gptoss", "--reasoning-format harmony"),
        (
            """--speculative-config '{"method": "eagle3", "model": "a_b", "revision": "v"}'""",
            "--draft a_b --draft-revision v",
        ),
        ("""--speculative-config '{"method": "deepseek_mtp"}'""", "--draft mtp"),
        (
            "--speculative-config.method ngram --speculative-config.num_speculative_tokens 3",
            "--draft lookup --width 3",
        ),
    ],
)
def test_an_alias_starts_the_same_server(serve, launches, theirs, ours):
    assert serve(f"my_model {theirs}") == serve(f"--model my_model {ours}")
    aliased, own = launches
    assert aliased == own and own.engine.model == "my_model"


def test_a_flag_without_a_meaning_gets_a_line_and_changes_nothing(serve, launches):
    *warnings, _ = serve(
        """M --enforce-eager --seed 0 --speculative-config '{"prompt_lookup_max": 4}'"""
    )
    serve("M")
    names = [line.split()[1] for line in warnings]
    assert names == ["--enforce-eager", "--seed", "--speculative-config.prompt_lookup_max"]
    assert launches[0] == launches[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("M --model N", "both 'M' and --model N name a model"),
        ("M --model-path N", "--model-path means --model N, but --model gives M"),
        ("M --max-model-len 8k --context-length 9", "means --context-length 8000, but"),
        ("M --max-model-len 0", "must be a number of tokens"),
        ("M --max-num-seqs 0", "must be at least 1"),
        ("M --kv-cache-dtype fp8", "--kv-dtype int8"),
        ("M --quantization awq", "a quantized checkpoint needs no flag"),
        ("M --enable-lora", "--lora merges one adapter"),
        ("M --speculative-config {", "--speculative-config is not valid JSON"),
        ("M --speculative-config.method medusa", "medusa is not supported"),
        ("M --speculative-config.method eagle3", 'needs a "model"'),
    ],
)
def test_what_cannot_work_gets_advice_before_the_server_starts(serve, launches, line, cause):
    (error,) = serve(line)
    assert cause in error and launches == []
