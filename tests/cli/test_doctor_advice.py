"""`doctor --model` on configs of real sizes, whose weights are nowhere."""

import re
from dataclasses import replace

import pytest

from tests.cli.test_doctor import facts_of
from tests.support.machines import GIB, machine_of
from tests.support.tiny import edit_json, longrope, save_tiny
from tests.support.written_gguf import write_llama
from truedraft_cli.commands import doctor as command
from truedraft_cluster.placement.drafters import PUBLISHED
from truedraft_workers.models.registry import FAMILIES

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "layer_types": None,
    "tie_word_embeddings": False,
}
EXPERTS = {"model_type": "qwen3_moe", "architectures": None, "num_experts": 16}
ROWS = {"As stored": (), **{f"With --quantize {q}": ("--quantize", q) for q in ("int8", "int4")}}


@pytest.fixture
def publish(hub, tmp_path):
    def run(name="Qwen/Qwen3-8B", **keys):
        folder = save_tiny(tmp_path / name, "qwen3", dtype="bfloat16")
        edit_json(folder / "config.json", **QWEN3_8B | keys)
        hub.publish(name, folder)
        hub.failures["RANGE", "model.safetensors"] = 416  # So the config alone gives the sizes.
        return folder

    return run


@pytest.fixture
def doctor(truedraft, monkeypatch, hub):
    def run(gib, *flags, model="Qwen/Qwen3-8B"):
        machine = replace(machine_of(4, node_gib=1024), memory_available_bytes=int(gib * GIB))
        monkeypatch.setattr(command, "inspect_machine", lambda: machine)
        result = truedraft("doctor", "--model", model, *flags)
        assert "model.safetensors" not in hub.downloads()
        return result

    return run


def cells(result, row):
    return re.split(r"  +", facts_of(result)[row])


def drafters(result):
    return re.findall(r"--draft (\S+)  \(", result.stdout)


def test_the_table_has_what_the_weights_and_keys_take(publish, doctor):
    publish()
    result = doctor(20)
    assert (result.status, facts_of(result)["Verdict"]) == (0, "it runs here with these options")
    assert cells(result, "One request of") == ["4096 tokens", "32768 tokens", "40960 tokens"]
    (short, _), (long, _), _ = (cell.split(" GiB ") for cell in cells(result, "As stored"))
    weights, token = 2 * 8.19e9 / GIB, 36 * 2 * 8 * 128 * 2 / GIB
    assert weights < float(short) < 1.05 * weights + 2
    assert float(long) - float(short) == pytest.approx((32768 - 4096) * token, abs=0.1)
    fitting = [sum(cell.endswith("fits") for cell in cells(result, row)) for row in ROWS]
    assert fitting == [1, 3, 3]


@pytest.mark.parametrize("row", ROWS)
def test_a_figure_is_that_of_the_plan_for_one_request(publish, doctor, row):
    publish()
    figure = cells(doctor(4, "--tp", 2), row)[1].removesuffix(" too big")
    sizes = ("--context-length", 32768, "--kv-cache-tokens", 32768, "--max-running-requests", 1)
    planned = facts_of(doctor(64, "--tp", 2, *sizes, *ROWS[row]))
    assert f"up to {figure}," in planned["Memory needed"]


def test_the_flags_for_a_model_that_is_too_big_make_it_fit(publish, doctor):
    publish()
    result = doctor(12)
    assert result.status == 1 and "not enough memory" in result.errors[-1]
    flags = facts_of(result)["Verdict"].partition("fits with ")[2].split()
    assert flags[:4] == ["--quantize", "int8", "--context-length", "4096"]
    assert doctor(12, *flags).status == 0
    assert facts_of(doctor(4))["Verdict"] == "it is supported, but too big for this memory"


def test_the_verdict_names_the_size_that_its_flags_replace(publish, doctor):
    publish()
    facts = facts_of(doctor(64, "--kv-cache-gib", 500))
    assert facts["Verdict"].endswith("--max-running-requests 1 in place of --kv-cache-gib")
    assert facts["Sizes"].startswith("estimated from the config")


def test_a_quantization_that_saves_nothing_is_left_out(publish, doctor):
    """Only the vocabulary is not in 4 bits yet, and that goes no lower than int8."""
    publish(quantization_config={"quant_method": "awq"})
    assert ROWS.keys() & facts_of(doctor(64)).keys() == {"As stored", "With --quantize int8"}


def test_longrope_s_table_goes_on_to_the_long_context(publish, doctor):
    publish(rope_parameters=longrope(64, 4096))
    result = doctor(64)
    assert facts_of(result)["Context length"] == "4096 tokens"
    assert cells(result, "One request of")[-1] == "40960 tokens"


TRAINED = ["z-lab/Qwen3-8B-DFlash-b16", "AngelSlim/Qwen3-8B_eagle3"]


@pytest.mark.parametrize(
    ("name", "keys", "gib", "flags", "expected"),
    [
        ("Qwen/Qwen3-8B", {}, 64, (), [*TRAINED, "Qwen/Qwen3-0.6B", "self", "lookup"]),
        ("acme/qwen3-8b-tuned", {}, 20, (), [*TRAINED, "Qwen/Qwen3-0.6B", "lookup"]),
        ("acme/Qwen3-80B", {"vocab_size": 1000}, 64, (), ["self", "lookup"]),
        ("acme/other", {}, 64, ("--quantize", "int8"), ["lookup"]),
        ("acme/other", {"mtp_num_hidden_layers": 1}, 64, (), ["mtp", "self", "lookup"]),
        ("acme/other", {"hidden_size": 128}, 64, (), ["lookup"]),
        ("acme/other", EXPERTS, 64, (), ["lookup"]),
        ("Qwen/Qwen3-0.6B", {"hidden_size": 512}, 64, ("--quantize", "int8"), ["lookup"]),
    ],
)
def test_drafters_are_those_that_can_pay(publish, doctor, name, keys, gib, flags, expected):
    publish(name, **keys)
    result = doctor(gib, *flags, model=name)
    assert drafters(result) == expected
    assert result.stdout.count("has not been run") == sum("/" in each for each in expected)


def test_published_drafters_are_for_families_that_run():
    assert {each.model_type for each in PUBLISHED} <= FAMILIES.keys()


def test_images_tools_and_reasoning_are_told(publish, doctor):
    folder = publish()
    facts = facts_of(doctor(64))
    assert (facts["Images"], facts["Reasoning"]) == ("no: it has no vision tower", "no")
    assert facts["Tools"] == "yes, in the generic format, not one of its own"

    folder = publish("acme/thinker")
    (folder / "chat_template.jinja").write_text("{{ messages }}{{ tools }}<tool_call></think>")
    facts = facts_of(doctor(64, model="acme/thinker"))
    assert facts["Tools"] == "yes, in the qwen format"
    assert facts["Reasoning"] == "yes, in the think format"


def test_a_head_that_no_kernel_takes_is_refused(publish, doctor):
    publish(head_dim=2048)
    assert "head_dim 2048 is above the largest supported" in doctor(64).errors[-1]


def test_a_gguf_repository_is_judged_by_its_header(hub, doctor, tmp_path):
    write_llama(tmp_path / "gguf" / "a-Q4_K_M.gguf")
    hub.publish("acme/a-GGUF", tmp_path / "gguf")
    facts = facts_of(doctor(8, model="acme/a-GGUF:Q4_K_M"))
    assert facts["Model"].endswith("(not downloaded yet)") and hub.downloads() == []
    assert (facts["Chat"], facts["One request of"]) == ("yes", "1024 tokens")
    assert facts["Verdict"] == "it runs here with these options"
