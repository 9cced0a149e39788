"""A launch line written for SGLang, and the everyday options of `serve`."""

import json
import ssl
import urllib.request

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.server import ServerProcess, serve, started, wait_until
from tests.support.tiny import save_tiny_dflash
from tests.support.tls import make_tls
from truedraft_workers.ops import kernel_sets

SGLANG_LINE = (
    "--model-path {target} --speculative-algorithm DFLASH --speculative-draft-model-path {dflash} "
    "--speculative-dflash-block-size 9 --device cpu --attention-backend intel_amx "
    "--trust-remote-code --disable-overlap-schedule --context-length 8192 "
    "--max-running-requests 8 --mem-fraction-static 0.3 --tp 2"
)
REQUEST = {"prompt": "Two words", "max_tokens": 32, "ignore_eos": True, "trace": True}


@pytest.mark.full
def test_sglangs_line_serves_what_plain_decoding_gives(target, tmp_path):
    line = SGLANG_LINE.format(target=target, dflash=save_tiny_dflash(tmp_path, target))
    with started(*line.split(), "--port", 0, "--grpc-port", 0) as process:
        server = ServerProcess(process)
        with server.client() as client:
            info, answer = client.info(), client.generate(**REQUEST)
        process.terminate()
        assert server.wait() == 0
    with inprocess_server(target, numerics="amx") as plain:
        expected = plain.client.generate(**REQUEST)

    assert (answer.token_ids, answer.logits_digest) == (expected.token_ids, expected.logits_digest)
    assert answer.spec_num_proposed_drafts > expected.spec_num_proposed_drafts == 0
    assert (info.drafter_kind, info.width, info.tp) == ("dflash", 8, 2)
    assert (info.context_length, info.max_running_requests) == (8192, 8)
    assert [each.split()[1] for each in server.log if "has no effect" in each] == [
        "--trust-remote-code",
        "--disable-overlap-schedule",
    ]
    obstacle = kernel_sets.amx_obstacle()
    assert info.numerics_class == ("fma" if obstacle else "amx")
    assert sum((obstacle or "only on a software model") in each for each in server.log) == 1


@pytest.mark.full
def test_a_guarded_server_with_its_own_name_template_and_log(target, tmp_path):
    (tls, ca), template = make_tls(tmp_path), tmp_path / "template.jinja"
    template.write_text("{{ greeting }}{{ messages[0].content }}")
    flags = (
        *("--model", target, "--draft", "none", "--kv-cache-gib", 2**-10, "--no-prefix-cache"),
        *("--served-model-name", "tiny", "--chat-template", template, "--log-interval", 0.05),
        *("--tls-cert", tls.certificate_chain, "--tls-key", tls.private_key),
    )
    with (
        serve(*flags, env={"TRUEDRAFT_API_KEY": "open-sesame"}) as server,
        server.client(api_key="open-sesame", root_certificates=ca) as client,
    ):
        info = client.info()
        answer = client.generate(
            messages=[{"role": "user", "content": "a secret"}],
            chat_template_kwargs={"greeting": "Hi, "},
            max_tokens=4,
        )
        wait_until(lambda: any(each.startswith("info: ") for each in server.log))
        handler = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), handler)
        url = f"https://{server.http_address}/v1/models"
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            opener.open(url)
        refusal.value.close()
        opener.addheaders = [("Authorization", "Bearer open-sesame")]
        with opener.open(url) as response:
            models = json.load(response)["data"]

    assert bytes(answer.prompt_token_ids) == b"Hi, a secret"
    assert [model["id"] for model in models] == ["tiny"]
    assert (info.kv_cache_tokens, info.prefix_cache) == (2048, False)
    assert any(each.startswith(f"Serving {target} as tiny at https://") for each in server.log)
    assert not [each for each in server.log if "sesame" in each or "secret" in each]
