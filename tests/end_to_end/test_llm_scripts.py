"""`truedraft.LLM` with real servers, as scripts use it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

import truedraft
from tests.support.processes import is_gone
from tests.support.server import PATIENCE_SECONDS, wait_until

# It has no main guard, and its last fork outlives it and holds its pipes.
SCRIPT = """
import os, signal, sys, threading, time
import truedraft

def state():
    return dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()]

before = state()
llm = truedraft.LLM(model=sys.argv[1], kv_cache_tokens=2**16)
ask = lambda: [each.token_ids for each in llm.generate(["a", "bc"], max_tokens=4, seed=1)]
first = ask()
for prompt in ("a", ["a", "b"]):
    threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
    try:
        llm.generate(prompt, ignore_eos=True)
    except KeyboardInterrupt:
        assert ask() == first
    else:
        sys.exit("Ctrl-C did not end the call")
assert state() == before and not {"ray", "torch", "truedraft_cli"} & sys.modules.keys()
if not (fork := os.fork()):
    time.sleep(600)
print(fork, flush=True)
input()
"""


@contextmanager
def script(path, text, *arguments):
    path.write_text(text)
    with subprocess.Popen(
        [sys.executable, path, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("ending", ["kill", pytest.param("exit", marks=pytest.mark.full)])
def test_a_script_goes_on_after_ctrl_c_and_leaves_nothing_behind(target, tmp_path, ending):
    with script(tmp_path / "script.py", SCRIPT, target) as process:
        fork = int(process.stdout.readline())
        family = psutil.Process(process.pid).children(recursive=True)
        servers = [each for each in family if each.pid != fork]
        assert len(servers) > 3

        if ending == "kill":
            process.kill()
            wait_until(lambda: all(map(is_gone, servers)))
        else:
            print(file=process.stdin, flush=True)
            assert process.wait(PATIENCE_SECONDS) == 0 and all(map(is_gone, servers))


@pytest.mark.full
def test_two_start_at_once_from_threads_and_give_the_same_bits(target, drafter):
    def start(draft):
        return truedraft.LLM(target, draft=draft, kv_cache_tokens=1024)

    with ThreadPoolExecutor(2) as threads:
        plain, drafted = threads.map(start, ["none", drafter])
    with plain, drafted:
        assert [llm.info().drafter_kind for llm in (plain, drafted)] == ["none", "model"]
        prompts, options = ["a", "bc", "def"], {"max_tokens": 8, "seed": 1, "trace": True}
        alone = [plain.generate(prompt, **options).logits_digest for prompt in prompts]
        assert [each.logits_digest for each in drafted.generate(prompts, **options)] == alone


@pytest.mark.full
def test_a_failed_start_has_the_servers_own_cause(tmp_path):
    with pytest.raises(truedraft.StartError, match=rf"{tmp_path}.* config\.json"):
        truedraft.LLM(tmp_path)
