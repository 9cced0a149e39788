"""--cache-dir in a real server, which is stopped or killed."""

import signal

import pytest

from tests.support.decoding import random_prompt
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.full


def test_each_tenant_s_prefixes_outlive_a_stop_and_a_kill(target, tmp_path):
    (keys := tmp_path / "keys").write_text("ann-key\nbob-key\n")
    flags = ("--model", target, "--tp", 2, "--cache-dir", tmp_path, "--api-keys-file", keys)

    def ask(server, key):
        with server.client(api_key=key) as client:
            ids = random_prompt(2001, 0)
            answer = client.generate(token_ids=ids, max_tokens=4, temperature=0, trace=True)
        return answer.cached_tokens, answer.logits_digest

    with serve(*flags) as server:
        cached, digest = ask(server, "ann-key")
        assert cached == 0
    assert server.wait() == 0
    keys.write_text("bob-key\nann-key\n")
    with serve(*flags) as server:
        assert [ask(server, key) for key in ("bob-key", "ann-key")] == [(0, digest), (2000, digest)]
        wait_until(lambda: len(list(tmp_path.glob("prefixes-*/" + "?" * 64))) == 2 * 2 * 125)
        server.process.send_signal(signal.SIGKILL)
    with serve(*flags) as server:
        assert ask(server, "bob-key") == (2000, digest)
        assert server.metric("truedraft_disk_cache_loaded_tokens_total") == 2000
