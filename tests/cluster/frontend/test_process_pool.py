import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from operator import call

import psutil
import pytest

from tests.support.scripted import ScriptedReplica, scripted_service
from truedraft_cluster.frontend import service as service_module
from truedraft_cluster.frontend.process_pool import CrashError, ForkServer, ProcessPool
from truedraft_cluster.protocol.errors import InvalidRequestError, RequestError, UnavailableError
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message

# Its second runaway is one call into C, which no Python hook could interrupt.
SLOW_TEMPLATE = (
    "{% if messages[0].content == 'loop' %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% elif messages[0].content == 'power' %}{{ (messages | length + 8) ** 999999999 }}"
    "{% endif %}hi"
)
UNGUARDED_SCRIPT = """
import asyncio, functools, operator, os, time
from truedraft_cluster.frontend.process_pool import ForkServer, ProcessPool

async def main():
    pool = ProcessPool(ForkServer(functools.partial(functools.partial, eval)), 1, reuse=True)
    code = "[__import__('os').getpid(), 'torch' in __import__('sys').modules]"
    print(*await pool.run(operator.call, code), flush=True)
    await pool.run(operator.call, "9 ** 999999999")

asyncio.run(main())
"""


def chat(text):
    return Chat([Message("user", text)])


async def choices(service, prompt, **options):
    async with service.generate(GenerationRequest(prompt, **options)) as generation:
        return [delta.update for delta in await generation.choices()]


def pool_of(function):
    """Its state is the function, so `run(call, ...)` calls that in a worker."""
    server = ForkServer(partial(partial, function))
    return closing(server), ProcessPool(server, 1, reuse=True)


def wait_until_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@asynccontextmanager
async def slow_workers_busy(service):
    """Leaving cancels the endless requests that keep them so."""
    endless = asyncio.gather(*(service.tokenize(chat("loop"), True) for _ in range(2)))
    await slow_jobs(service, 2)
    yield
    assert not endless.done()
    endless.cancel()
    await asyncio.gather(endless, return_exceptions=True)


async def slow_jobs(service, count):
    async with asyncio.timeout(60):
        while service._slow.jobs < count:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("generations_up", [0, 1, pytest.param(2, marks=pytest.mark.full)])
def test_a_killed_process_is_replaced(generations_up):
    async def scenario():
        server, pool = pool_of(os.getpid)
        with server:
            first = psutil.Process(await pool.run(call))
            assert await pool.run(call) == first.pid
            [first, *first.parents()][generations_up].kill()
            wait_until_gone([first])
            second = psutil.Process(await pool.run(call))
            family = [second, second.parent()]
        wait_until_gone(family)
        pool.close()

    asyncio.run(scenario())


def test_a_bug_or_a_crash_fails_only_its_job_and_is_logged_without_its_text(caplog):
    async def scenario():
        server, pool = pool_of(call)
        with server, closing(pool):
            with pytest.raises(RequestError, match=r"^the server failed with ValueError$"):
                await pool.run(call, int, "secret")
            with pytest.raises(CrashError):
                await pool.run(call, os.abort)
            assert await pool.run(call, int, "7") == 7

    asyncio.run(scenario())
    assert "ValueError at" in caplog.text and "secret" not in caplog.text


def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing_when_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            worker, has_torch = parent.stdout.readline().split()
            family = psutil.Process(parent.pid).children(recursive=True)
            assert len(family) == 3 and has_torch == "False"
            assert os.getpgid(int(worker)) != os.getpgid(parent.pid), "Ctrl-C would reach it"
        finally:
            parent.send_signal(signal.SIGKILL)
        wait_until_gone(family)
        assert parent.stdout.read() == ""


def test_large_and_endless_requests_hold_up_no_small_one_and_can_be_aborted(monkeypatch):
    monkeypatch.setattr(service_module, "MAX_TEMPLATE_SECONDS", 3600)
    many = Chat([Message("user", "a") for _ in range(10**4)])
    large = ["a" * 10**6, many, chat("a" * 10**6)]
    replica = ScriptedReplica(context_length=10**5)

    async def scenario():
        async with scripted_service(replica, template=SLOW_TEMPLATE) as service:
            async with slow_workers_busy(service):
                waiting = asyncio.gather(
                    *(choices(service, p, n=2, request_id=str(i)) for i, p in enumerate(large))
                )
                others = asyncio.gather(
                    service.tokenize("a" * 10**5, True), service.detokenize([97] * 10**5, True)
                )
                await slow_jobs(service, 7)

                assert (await choices(service, chat("quick")))[0].text == "aé!"
                assert await service.detokenize(await service.tokenize("hi", True), True) == "hi"

                assert all(service.abort(str(index)) for index in range(3))
                for ended in await waiting:
                    assert [(c.token_ids, c.finish.reason) for c in ended] == [((), "abort")] * 2
                assert not others.done()
            assert await others == [(97,) * 10**5, "a" * 10**5]

    asyncio.run(scenario())
    assert replica.arrivals.qsize() == 1


def test_cancelling_a_job_kills_its_worker():
    async def scenario():
        server, pool = pool_of(call)
        with server:
            worker = psutil.Process(await pool.run(call, os.getpid))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.run(call, pow, 9, 999999999), 0.2)
            await asyncio.to_thread(wait_until_gone, [worker])

    asyncio.run(scenario())


@pytest.mark.parametrize("runaway", ["loop", "power"])
def test_an_endless_template_is_refused_in_the_end(monkeypatch, runaway):
    monkeypatch.setattr(service_module, "MAX_TEMPLATE_SECONDS", 0.3)

    async def scenario():
        async with scripted_service(ScriptedReplica(), template=SLOW_TEMPLATE) as service:
            with pytest.raises(InvalidRequestError, match=r"chat template took more than 0\.3 s"):
                await choices(service, chat(runaway))
            assert (await choices(service, chat("quick")))[0].text == "aé!"

    asyncio.run(scenario())


def test_a_stopping_service_fails_what_it_is_reading_and_what_comes_later():
    async def scenario():
        async with scripted_service(ScriptedReplica(), template=SLOW_TEMPLATE) as service:
            reading = asyncio.create_task(choices(service, chat("loop")))
            await slow_jobs(service, 1)

        for late in (reading, choices(service, "hi"), service.tokenize("hi", True)):
            with pytest.raises(UnavailableError, match="shutting down"):
                await late

    asyncio.run(scenario())


class Unreadable(Sequence):
    """Like the lists of a gRPC request, whose items are converted only when they are read."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        raise AssertionError("an item was read")


def test_a_chat_with_too_long_a_list_is_refused_before_it_is_copied_to_a_worker():
    chats = {
        "1000000 (messages|entries)": Chat(Unreadable()),
        "1000000 tool_calls": Chat([Message("assistant", "", tool_calls=Unreadable())]),
        "1000000 tools": Chat([Message("user", "hi")], Unreadable()),
    }

    async def scenario():
        async with scripted_service(ScriptedReplica()) as service:
            for cause, prompt in chats.items():
                for refused in (choices(service, prompt), service.tokenize(prompt, True)):
                    with pytest.raises(InvalidRequestError, match=cause):
                        await refused

    asyncio.run(scenario())
