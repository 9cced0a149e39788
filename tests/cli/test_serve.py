"""What `serve` makes of its own flags and of SGLang's."""

import logging
import shlex
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.server import READY_LINE
from truedraft_cli.commands import serve as command
from truedraft_cli.main import with_command
from truedraft_cluster.config import EngineOptions, ListenOptions, ServiceOptions, Tls

FAILED_START = "error: no such model"
DRAFTED = "--model-path M --speculative-draft-model-path D"


@pytest.fixture
def serve(truedraft, launches):
    return lambda line: truedraft("serve", *shlex.split(line))


def test_the_defaults(serve, launches):
    assert serve("--model M").errors == [FAILED_START]
    assert vars(launches[0]) == {
        "engine": EngineOptions("M", draft="auto"),
        "listen": ListenOptions(),
        "service": ServiceOptions(log_seconds=10),
    }


def test_every_option_of_a_server_has_a_flag(serve, launches):
    serve(
        "--model M --host ::1 --grpc-port 1 --http-port 2 --api-key K --tls-cert C --tls-key P "
        "--grpc-keepalive 30 --served-model-name N --chat-template T --tool-format qwen "
        "--reasoning-format none --log-interval 0.5 --allow-unauthenticated "
        "--allowed-origins https://o --allowed-hosts h"
    )
    tls = Tls(Path("C"), Path("P"))
    listen = ListenOptions("::1", 1, 2, ("K",), False, tls, 30, True, ("https://o",), ("h",))
    assert launches[0].listen == listen
    assert launches[0].service == ServiceOptions("N", Path("T"), "qwen", "none", 0.5)


def test_the_key_comes_from_the_flag_or_else_the_environment(serve, launches, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_API_KEY", "sesame")
    serve("--model M")
    serve("--model M --api-key other")
    assert [each.listen.api_keys for each in launches] == [("sesame",), ("other",)]
    assert "sesame" not in serve("--help").stdout + repr(launches)


def test_an_empty_variable_does_not_open_the_server(serve, launches, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_API_KEY", "")
    (line,) = serve("--model M").errors
    assert "TRUEDRAFT_API_KEY is empty" in line and launches == []


def test_keys_add_up_from_flags_and_a_file(serve, launches, monkeypatch, tmp_path):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfc\r\n\r\n d \n#ann\n # revoked\na")
    monkeypatch.setenv("TRUEDRAFT_API_KEY", "e")
    serve(f"--model M --api-key a --api-key b --api-keys-file {keys}")
    serve(f"--model M --api-keys-file {keys}")
    assert ["".join(each.listen.api_keys) for each in launches] == ["abcd", "ecda"]


def test_a_file_without_keys_does_not_open_the_server(serve, launches, tmp_path):
    (tmp_path / "blank").write_text(" \n#revoked\n")
    for name, cause in (("blank", "has no key"), ("gone", "cannot read")):
        assert cause in serve(f"--model M --api-keys-file {tmp_path / name}").errors[0]
    assert "--api-key is empty" in serve("--model M --api-key a --api-key ''").errors[0]
    assert launches == []


@pytest.mark.parametrize(
    "flags",
    [
        "--allowed-origins 'https://A.example:443/, http://[::1]:3000'",
        "--allowed-origins https://a.example --allowed-origins http://[::1]:3000",
        """--allowed-origins '["https://a.example", "http://[::1]:3000"]'""",
    ],
)
def test_origins_are_kept_as_browsers_send_them(serve, launches, flags):
    serve(f"--model M {flags}")
    assert launches[0].listen.allowed_origins == ("https://a.example", "http://[::1]:3000")


@pytest.mark.parametrize(
    "flags",
    [
        "--allowed-origins a.example",
        "--allowed-origins https://*.example",
        "--allowed-origins https://a.example/app",
        "--allowed-hosts https://a.example",
        "--allowed-hosts ''",
    ],
)
def test_an_origin_or_host_that_could_never_match_is_refused(serve, launches, flags):
    assert "takes * or the likes of" in serve(f"--model M {flags}").errors[0]
    assert launches == []


def test_only_serve_shows_the_servers_log(truedraft, serve):
    def shown():
        names = ("truedraft_cluster.frontend", "uvicorn.access")
        return [logging.getLogger(name).isEnabledFor(logging.INFO) for name in names]

    serve("--model M")
    assert shown() == [True, False]
    truedraft("chat", "--model", "M")
    assert shown() == [False, False]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 16",
            "--draft lookup --width 15",
        ),
        (
            "--speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            "--draft mtp --width 3",
        ),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path M", "--draft mtp"),
        ("--speculative-draft-model D --speculative-dspark-block-size 7", "--draft D --width 7"),
        ("--speculative-algorithm none", "--draft none"),
        (
            "--speculative-draft-model-path D --speculative-dflash-block-size 1",
            "--draft D --width 0",
        ),
        (
            "--speculative-draft-model D --speculative-draft-model-revision v",
            "--draft D --draft-revision v",
        ),
        ("--tp-size 2 --dp 1 --port 30000 --dtype bfloat16", "--tp 2 --http-port 30000"),
        ("--tensor-parallel-size 3 --tp 3 --dp-size 1 --data-parallel-size 1", "--tp 3"),
        ("--dp-size 2 --watchdog-timeout 45", "--replicas 2 --step-timeout 45"),
        ("--port 0 --mem-fraction-static 0.5", "--http-port 0 --memory-fraction 0.5"),
        ("--max-total-tokens 99 --disable-radix-cache", "--kv-cache-tokens 99 --no-prefix-cache"),
        ("--chunked-prefill-size 512", "--prefill-chunk 512"),
        ("--tool-call-parser qwen25", "--tool-format qwen"),
        ("--tool-call-parser llama3", "--tool-format llama3"),
        ("--tool-call-parser qwen3_coder", "--tool-format qwen-xml"),
        ("--tool-call-parser deepseekv4", "--tool-format deepseek-v4"),
        ("--tool-call-parser dots", "--tool-format dots"),
        ("--tool-call-parser muse", "--tool-format muse"),
        ("--reasoning-parser gpt-oss", "--reasoning-format harmony"),
        ("--reasoning-parser muse", "--reasoning-format muse"),
        ("--reasoning-parser deepseek-v4", "--reasoning-format think"),
        ("--reasoning-parser deepseek-r1", "--reasoning-format think"),
    ],
)
def test_an_alias_starts_the_same_server(serve, launches, theirs, ours):
    assert serve(f"--model-path M {theirs}").errors == [FAILED_START]
    serve(f"--model M {ours}")
    aliased, own = launches
    assert aliased == own


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [("DFLASH", "dflash"), ("standalone", "model"), ("DSPARK", "dspark"), ("EAGLE3", "eagle3")],
)
def test_an_algorithm_says_what_the_drafter_must_be(serve, launches, algorithm, kind):
    serve(f"{DRAFTED} --speculative-algorithm {algorithm}")
    assert launches[0].engine == EngineOptions("M", draft="D", draft_kind=kind)


@pytest.mark.parametrize(
    ("variable", "flags", "cpu_bind", "lines"),
    [
        ("0-3|4-7", "", "0-3|4-7", ["SGLANG_CPU_OMP_THREADS_BIND sets --cpu-bind 0-3|4-7"]),
        ("all", "", None, []),
        (
            "0-3|4-7",
            "--cpu-bind 0|1",
            "0|1",
            ["warning: SGLANG_CPU_OMP_THREADS_BIND has no effect here: --cpu-bind overrides it"],
        ),
    ],
)
def test_sglangs_variable_binds_cpus(
    serve, launches, monkeypatch, variable, flags, cpu_bind, lines
):
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", variable)
    assert serve(f"--model M --tp auto {flags}").errors == [*lines, FAILED_START]
    assert (launches[0].engine.tp, launches[0].engine.cpu_bind) == (None, cpu_bind)


@pytest.mark.parametrize(
    ("algorithm", "topk", "width", "idle"),
    [
        ("EAGLE3", 1, 3, ["num-draft-tokens"]),
        ("EAGLE3", 4, None, ["eagle-topk", "num-draft-tokens", "num-steps"]),
        ("STANDALONE", 1, 15, ["eagle-topk", "num-steps"]),
    ],
)
def test_sglangs_tree_flags_set_a_chain_or_leave_the_tree_to_auto(
    serve, launches, algorithm, topk, width, idle
):
    *warnings, _ = serve(
        f"{DRAFTED} --speculative-algorithm {algorithm} --speculative-eagle-topk {topk} "
        "--speculative-num-steps 3 --speculative-num-draft-tokens 16"
    ).errors
    assert launches[0].engine.width == width
    assert sorted(line.split()[1].removeprefix("--speculative-") for line in warnings) == idle


def test_each_flag_without_a_meaning_gets_a_line_and_changes_nothing(serve, launches, monkeypatch):
    monkeypatch.setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1")
    assert serve("--model M --kv-cache-tokens 99").errors == [FAILED_START]
    *warnings, _ = serve(
        "--model-path M --attention-backend triton --trust-remote-code --page-size=64 "
        "--chunked-prefill-size -1 --max-total-tokens 99 --mem-fraction-static 0.9"
    ).errors
    assert sorted(line.partition(" has no effect here: ")[0] for line in warnings) == [
        "warning: --attention-backend",
        "warning: --chunked-prefill-size",
        "warning: --mem-fraction-static",
        "warning: --page-size",
        "warning: --trust-remote-code",
        "warning: SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
    ]
    assert launches[0] == launches[1]


def test_intel_amx_asks_for_class_amx(serve, launches):
    assert serve("--model M --attention-backend intel_amx").errors == [FAILED_START]
    serve("--model M --numerics amx")
    assert launches[0] == launches[1] and launches[0].engine.numerics == "amx"
    (error,) = serve("--model M --attention-backend intel_amx --numerics fma").errors
    assert "--attention-backend means --numerics amx" in error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model M --api-key ' '", "--api-key is empty"),
        ("--model M --tls-cert C", "--tls-cert and --tls-key go together"),
        ("--model M --tls-key P", "--tls-cert and --tls-key go together"),
        ("--model M --grpc-keepalive 0", "--grpc-keepalive must be from 1"),
        ("--model M --log-interval nan", "--log-interval must be from 0"),
        ("--model M --served-model-name ''", "--served-model-name must be one line"),
        ("--model M --tool-format pythonic", "--tool-format"),
        ("--model-path M --model N", "--model-path means --model M, but --model gives N"),
        ("--model-path M --port 1 --http-port 8000", "but --http-port gives 8000"),
        (f"{DRAFTED} --speculative-num-draft-tokens 9 --width 9", "means --width 8, but --width"),
        (
            f"{DRAFTED} --speculative-num-draft-tokens 5 --speculative-dflash-block-size 9",
            "but --speculative-dflash-block-size gives 8",
        ),
        (f"{DRAFTED} --speculative-algorithm NGRAM", "but --speculative-algorithm gives lookup"),
        (f"{DRAFTED} --speculative-algorithm MEDUSA", "MEDUSA is not supported: give one of DF"),
        (f"{DRAFTED} --speculative-algorithm EAGLE", "EAGLE means the target's own MTP head"),
        ("--model M --speculative-algorithm EAGLE3", "EAGLE3 needs a drafter's checkpoint"),
        (
            f"{DRAFTED} --speculative-algorithm DFLASH --speculative-dspark-block-size 7",
            "dspark-block-size does not go with DFLASH",
        ),
        (f"{DRAFTED} --speculative-num-draft-tokens 0", "-tokens must be from 1 to 65, not 0"),
        (
            f"{DRAFTED} --speculative-algorithm STANDALONE --speculative-dflash-block-size 9",
            "does not go with STANDALONE",
        ),
        ("--model-path M --speculative-algorithm DFLASH", "DFLASH needs a drafter's checkpoint"),
        ("--model-path M --mem-fraction-static nan", "--mem-fraction-static must be above 0"),
        ("--model-path M --mem-fraction-static 0.3 --kv-cache-gib 1", "-static and --kv-cache-gib"),
        ("--model-path M --tp-size 0", "--tp-size must be at least 1, not 0"),
        ("--model-path M --port 65536", "--port must be from 0 to 65535"),
        ("--model-path M --dp-size 0", "--dp-size must be at least 1, not 0"),
        ("--model-path M --tp-size 2 --tp auto", "--tp-size means --tp 2, but --tp gives auto"),
        ("--model-path M --tool-call-parser pythonic", "pythonic is not supported"),
        ("--model-path M --reasoning-parser kimi", "kimi is not supported"),
        ("--model-path M --trust-remote-code --enable-pdmux", "No such option: --enable-pdmux"),
    ],
)
def test_bad_input_is_one_line_before_the_server_starts(serve, launches, line, cause):
    (error,) = serve(line).errors
    assert error.startswith("error: ") and cause in error and launches == []


@pytest.mark.parametrize(
    ("line", "launch"),
    [
        ("--model-path M", True),
        ("--tp 2 --model-path=M", True),
        ("serve --model-path M", False),
        ("generate --model-path M", False),
        ("--version", False),
        ("", False),
    ],
)
def test_a_launch_line_needs_no_command(line, launch):
    assert with_command(line.split()) == ["serve"] * launch + line.split()


def test_media_domains_are_named_one_by_one(truedraft, launches):
    truedraft("serve", "--model", "m", "--allowed-media-domains", '["A.example", "b.example:90"]')
    assert launches[0].service.allowed_media_domains == ("a.example", "b.example:90")
    [error] = truedraft("serve", "--model", "m", "--allowed-media-domains", "*").errors
    assert "takes the likes of images.example.com" in error


@pytest.mark.parametrize(
    ("flags", "bound", "said"),
    [
        ("", "127.0.0.1:8000", "M at http://127.0.0.1:8000/v1"),
        ("--served-model-name N", "0.0.0.0:80", "M as N at http://127.0.0.1:80/v1"),
        ("--tls-cert C --tls-key P", "[::]:443", "M at https://[::1]:443/v1"),
    ],
)
def test_the_ready_line_has_a_time_and_the_url_to_paste(serve, monkeypatch, flags, bound, said):
    server = SimpleNamespace(
        http_address=bound, grpc_address="host:1", wait=lambda: None, drain=lambda seconds: True
    )
    monkeypatch.setattr(command, "running_server", lambda *options: nullcontext(server))
    day, time, line = serve(f"--model M {flags}").stderr.split(" ", 2)
    assert datetime.fromisoformat(f"{day} {time}") <= datetime.now()
    assert line == f"Serving {said} and by gRPC at host:1\n" and READY_LINE.search(line)
