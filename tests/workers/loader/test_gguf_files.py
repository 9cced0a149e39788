import shutil

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from tests.support.written_gguf import llama_tensors, write_gguf, write_llama
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import open_checkpoints, pin_revisions
from truedraft_workers.loader.checkpoint import is_outline, open_checkpoint, outline_checkpoint
from truedraft_workers.loader.fingerprint import difference, with_digests
from truedraft_workers.loader.gguf import header
from truedraft_workers.loader.gguf.names import choose_file
from truedraft_workers.loader.sources import resolve_commit
from truedraft_workers.utils.startup import SetupError, no_progress

REPO = "acme/tiny-GGUF"
PUBLISHED = [
    "README.md", "mmproj-F16.gguf", "mmproj-x-Q4_K_M.gguf", "x-imatrix.gguf", "imatrix_data.gguf",
    "dflash-x-Q4_K_M.gguf", "MTP/x-Q4_K_M.gguf", "x-BF16-Q4_0.gguf", "x-IQ4_XS.gguf",
    "x-Q4_0_4_4.gguf", "x-Q4_K.gguf", "x-Q4_K_L.gguf", "x.q4_k_m.gguf", "x-UD-Q4_K_M.gguf",
    "x-UD-Q4_K_XL.gguf", "x-Q2_K-imatrix.gguf", "x-Q2_K_L.gguf", "x-TQ1_0.gguf",
    "x-MXFP4_MOE.gguf", "x-mine.gguf", "BF16/x-BF16-00002-of-00002.gguf",
    "BF16/x-BF16-00001-of-00002.gguf", "Q6_K/x-00001-of-00001.gguf",
]  # fmt: skip


def digests(name, revision=None):
    return with_digests(open_checkpoint(str(name), revision)).digests


def files_of(checkpoint):
    return sorted({tensor.file.name for tensor in checkpoint.tensors.values()})


@pytest.mark.parametrize(
    ("selector", "chosen"),
    [
        (None, "x.q4_k_m.gguf"),
        ("Q4_K_M", "x.q4_k_m.gguf"),
        ("q4_k", "x-Q4_K.gguf"),
        ("Q4_0", "x-BF16-Q4_0.gguf"),
        ("UD-Q4_K_M", "x-UD-Q4_K_M.gguf"),
        ("ud-q4_k_xl", "x-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "x-UD-Q4_K_XL.gguf"),
        ("Q2_K", "x-Q2_K-imatrix.gguf"),
        ("bf16", "BF16/x-BF16-00001-of-00002.gguf"),
        ("Q6_K", "Q6_K/x-00001-of-00001.gguf"),
        ("MXFP4_MOE", "x-MXFP4_MOE.gguf"),
        ("mine", "x-mine.gguf"),
        ("X-IQ4_XS.GGUF", "x-IQ4_XS.gguf"),
        ("x-BF16-00002-of-00002.gguf", "BF16/x-BF16-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_its_file(selector, chosen):
    assert choose_file(PUBLISHED, selector, as_drafter=False) == chosen


@pytest.mark.parametrize("selector", ["F16", "Q4_XS", "Q4", "K_M", "Q1_0", "Q8_0", "dflash", "("])
def test_a_tag_does_not_pick_a_lookalike(selector):
    with pytest.raises(SetupError, match=r"; it has BF16, IQ4_XS, MXFP4_MOE, Q2_K, .* UD-Q4_K_XL"):
        choose_file(PUBLISHED, selector, as_drafter=False)


@pytest.mark.parametrize(
    ("files", "target", "drafter"),
    [
        ("a-F16 a-Q8_0 a-Q2_K", "a-Q8_0", "a-Q8_0"),
        ("a-imatrix a-mmproj-Q8_0 b-Q5_0 b-Q6_K", "b-Q5_0", "b-Q5_0"),
        ("a-Q5_0 eagle3-a-Q8_0", "a-Q5_0", "eagle3-a-Q8_0"),
        ("a-Q5_0 a-DSpark-Q4_K_M", "a-Q5_0", "a-DSpark-Q4_K_M"),
        ("a-MTP-Q4_K_M mtp-a-Q4_K_M", "a-MTP-Q4_K_M", "mtp-a-Q4_K_M"),
        ("a-Q8_0 a-MTP-Q4_K_M", "a-Q8_0", "a-MTP-Q4_K_M"),
        ("a-IQ2XXS-imatrix", "a-IQ2XXS-imatrix", "a-IQ2XXS-imatrix"),
    ],
)
def test_the_default_depends_on_the_role(files, target, drafter):
    names = [f"{name}.gguf" for name in files.split()]
    chosen = [choose_file(names, None, as_drafter) for as_drafter in (False, True)]
    assert chosen == [f"{target}.gguf", f"{drafter}.gguf"]


def test_a_choice_is_never_a_guess():
    names = ["7B-Q4_K_M.gguf", "13B-Q4_K_M.gguf"]
    with pytest.raises(SetupError, match=r"several files fit Q4_K_M.*13B-Q4_K_M.gguf, 7B"):
        choose_file(names, None, as_drafter=False)
    assert choose_file(names, "7b-q4_k_m", as_drafter=False) == names[0]
    with pytest.raises(
        SetupError, match=r"no model, only dflash-a.gguf; give a drafter as --draft"
    ):
        choose_file(["dflash-a.gguf"], None, as_drafter=False)


def test_a_whole_file_is_preferred_to_its_parts():
    names = ["a-q4_k_m-00001-of-00002.gguf", "a-q4_k_m-00002-of-00002.gguf", "a-q4_k_m.gguf"]
    chosen = [choose_file(names, each, as_drafter=False) for each in (None, "Q4_K_M", names[1])]
    assert chosen == [names[2], names[2], names[0]]


def test_the_fingerprint_does_not_depend_on_names_or_parts(tmp_path, monkeypatch):
    file = write_llama(tmp_path / "folder" / "a-Q8_0.gguf")
    write_llama(tmp_path / "folder" / "a-F16.gguf", seed=1)
    (tmp_path / "folder" / "._a-Q8_0.gguf").touch()
    (tmp_path / "folder" / "config.json").write_text("{}")
    blob = shutil.copy(file, tmp_path / "sha256-6a0746a1ec1a")
    renamed = write_llama(tmp_path / "b.gguf", {"general.name": "B", "general.alignment": 64})
    write_llama(tmp_path / "split" / "c.gguf", split_max_tensors=4, small_first_shard=True)
    parts = sorted((tmp_path / "split").iterdir())
    (tmp_path / "link").symlink_to(file)
    (tmp_path / "part.gguf").symlink_to(parts[2])
    monkeypatch.chdir(tmp_path)

    assert len(parts) == 4
    for name in (file.parent, blob, renamed, *parts, "split", "link", "part.gguf"):
        assert digests(name) == digests(file), name
    assert all(tensor.file.is_absolute() for tensor in open_checkpoint("link").tensors.values())


@pytest.mark.parametrize(
    ("changes", "differs"),
    [
        ({"llama.rope.freq_base": 500.0}, "config.json"),
        ({"tokenizer.ggml.pre": "qwen2"}, "tokenizer.json"),
        ({"tokenizer.chat_template": "{{ messages }}"}, "tokenizer_config.json"),
        ({"general.sampling.temp": 0.5}, "generation_config.json"),
    ],
)
def test_the_fingerprint_covers_the_metadata(tmp_path, changes, differs):
    first, second = write_llama(tmp_path / "a.gguf"), write_llama(tmp_path / "b.gguf", changes)
    assert difference(digests(first), digests(second)) == f"it differs in {differs}"


def test_the_fingerprint_covers_both_ends_of_every_tensor(tmp_path):
    file = write_llama(tmp_path / "a.gguf")
    original, whole = digests(file), file.read_bytes()
    for tensor in gguf.GGUFReader(file).tensors:
        for at in (tensor.data_offset, tensor.data_offset + tensor.n_bytes - 1):
            changed = tmp_path / f"{at}.gguf"
            changed.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert difference(digests(changed), original).endswith(".weight")


def test_wrong_parts_are_named(tmp_path, refusal):
    first = write_llama(tmp_path / "a.gguf", split_max_tensors=4)
    second, third = (tmp_path / f"a-0000{part}-of-00003.gguf" for part in (2, 3))
    assert "must end like -00001-of-00003.gguf" in refusal(shutil.copy(first, tmp_path / "b.gguf"))
    second.unlink()
    assert f"{second.name} is missing" in refusal(third)
    shutil.copy(third, second)
    assert f"{second.name} is part 3 of 3 by its header, and part 2 of 3" in refusal(first)

    def part_of(tensors):
        write_llama(tmp_path / "other" / "a.gguf", tensors=tensors, split_max_tensors=4)
        shutil.copy(tmp_path / "other" / second.name, second)

    part_of(llama_tensors() | {"output.weight": np.ones((257, 32), np.float32)})
    assert f"{second.name} is part of a model with 12 tensors" in refusal(first)
    part_of(dict(reversed(llama_tensors().items())))
    assert f"is in both {first.name} and {second.name}" in refusal(first)


def test_parts_that_were_merged_again_are_one_file(tmp_path):
    left_over = {"split.no": 0, "split.count": 0, "split.tensors.count": 11}
    assert files_of(open_checkpoint(str(write_llama(tmp_path / "a.gguf", left_over)))) == ["a.gguf"]


@pytest.mark.parametrize(
    ("metadata", "what"),
    [
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "imatrix", "general.architecture": None}, "importance matrix"),
    ],
)
def test_other_kinds_of_gguf_are_explained(tmp_path, refusal, metadata, what):
    assert what in refusal(write_gguf(tmp_path / "a.gguf", metadata, llama_tensors()))


def test_safetensors_win_over_a_gguf_beside_them(hub, llama):
    write_llama(llama / "a-Q4_K_M.gguf")
    hub.publish(REPO, llama)
    for name in (str(llama), REPO):
        assert files_of(open_checkpoint(name)) == ["model.safetensors"]
    assert files_of(open_checkpoint(f"{REPO}:Q4_K_M")) == ["a-Q4_K_M.gguf"]


def test_a_wrong_path_is_explained(tmp_path, refusal):
    for name in (tmp_path / "absent.gguf", "absent.gguf", "./absent.gguf", "../a/absent.gguf"):
        assert refusal(name).startswith("no such folder or file, and not a hub id")
    assert "needs a hub id" in refusal(write_llama(tmp_path / "a.gguf"), "main")


@pytest.fixture
def published(hub, tmp_path):
    folder = tmp_path / "published"
    write_llama(folder / "a-Q4_K_M.gguf")
    write_llama(folder / "Q8_0" / "a-Q8_0.gguf", seed=1, split_max_tensors=6)
    write_llama(folder / "dflash-a-F16.gguf", seed=2)
    hub.publish(REPO, folder)
    return folder


PARTS = [f"Q8_0/a-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (REPO, ["a-Q4_K_M.gguf"]),
        (f"hf.co/{REPO}:latest", ["a-Q4_K_M.gguf"]),
        (f"{REPO}/a-Q4_K_M.gguf", ["a-Q4_K_M.gguf"]),
        (f"{REPO}:q8_0", PARTS),
        (f"huggingface.co/{REPO}:{PARTS[1]}", PARTS),
    ],
)
def test_only_the_chosen_files_are_downloaded_and_only_once(hub, published, name, files):
    reports = []
    checkpoint = open_checkpoint(name, progress=lambda *report: reports.append(report))
    assert checkpoint.name == name
    assert hub.downloads() == files
    sizes = {f"Downloading {REPO}/{file}": (published / file).stat().st_size for file in files}
    assert {label: done for label, done, _ in reports} == sizes

    hub.requests.clear()
    assert digests(name) == digests(published / files[0])
    assert {filename for _, filename in hub.requests if filename.endswith(".gguf")} == set()


def test_a_config_without_weights_is_passed_over(hub, published):
    (published / "config.json").write_text('{"model_type": "mixtral"}')
    assert files_of(open_checkpoint(REPO)) == ["a-Q4_K_M.gguf"]


def test_an_adapter_beside_a_gguf_is_not_passed_over(hub, published, refusal):
    (published / "adapter_config.json").write_text("{}")
    hub.publish(REPO, published)
    assert f"name {published / 'a-Q4_K_M.gguf'} to serve" in refusal(published)
    assert f"name {REPO}:a-Q4_K_M.gguf to serve" in refusal(REPO)
    for name in (published / "a-Q4_K_M.gguf", f"{REPO}:Q4_K_M"):
        assert files_of(open_checkpoint(str(name))) == ["a-Q4_K_M.gguf"]


def test_what_a_repository_lacks_is_named(hub, published, refusal, llama):
    assert refusal(f"{REPO}:Q5_K_M").endswith("with the tag Q5_K_M; it has Q4_K_M, Q8_0")
    assert "has no file b.gguf; it has Q8_0/" in refusal(f"{REPO}:b.gguf")
    assert "no such model" in refusal("acme/absent:Q4_K_M")
    assert "no revision v9" in refusal(f"{REPO}:Q4_K_M", "v9")
    hub.publish("acme/plain", llama)
    assert "has no GGUF file" in refusal("acme/plain:Q4_K_M")
    (published / PARTS[1]).unlink()
    assert f"has no {PARTS[1]}" in refusal(f"{REPO}:Q8_0")
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("changes", "kind", "cause"),
    [
        ({"general.architecture": "mamba"}, None, "mamba"),
        ({"tokenizer.ggml.pre": "chameleon"}, None, "chameleon"),
        ({}, gguf.GGMLQuantizationType.TQ2_0, "TQ2_0"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(
    hub, tmp_path, refusal, monkeypatch, changes, kind, cause
):
    monkeypatch.setattr(header, "_READ_BYTES", 1000)
    tensors = llama_tensors()
    if kind:
        tensors["blk.0.ffn_down.weight"] = np.zeros((32, 66), np.uint8), kind
    write_llama(tmp_path / "bad" / "a.gguf", changes, tensors=tensors, split_max_tensors=6)
    hub.publish(REPO, tmp_path / "bad")
    assert cause in refusal(REPO)
    assert hub.downloads() == []
    assert 0 < hub.range_bytes <= 7000


@pytest.mark.parametrize("has_ranges", [True, False])
def test_an_outline_needs_only_the_headers(hub, published, monkeypatch, has_ranges):
    monkeypatch.setattr(header, "_READ_BYTES", 1000)
    hub.has_ranges = has_ranges
    outline = outline_checkpoint(f"{REPO}:Q8_0", None)
    assert is_outline(outline)
    assert hub.downloads() == []
    whole = open_checkpoint(f"{REPO}:Q8_0")
    assert (outline.config, outline.weight_bytes) == (whole.config, whole.weight_bytes)
    assert outline.folder == whole.folder
    assert outline_checkpoint(f"{REPO}:Q8_0", None) == whole


def test_a_gated_repository_needs_the_token(hub, published, refusal, monkeypatch):
    hub.repositories[REPO].token = "hf_test"
    assert "gated" in refusal(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert files_of(open_checkpoint(REPO)) == ["a-Q4_K_M.gguf"]


def test_a_mirror_that_cannot_list_serves_a_file_by_name(hub, published, refusal):
    hub.can_list = hub.error_codes = False
    assert f"{REPO}:FILE.gguf" in refusal(f"{REPO}:Q8_0")
    assert digests(f"{REPO}:{PARTS[0]}") == digests(published / PARTS[0])


def test_a_failed_range_request_is_named(hub, published, refusal):
    hub.failures["RANGE", PARTS[1]] = 400
    assert f"cannot download {PARTS[1]} from the hub (HTTP 400)" in refusal(f"{REPO}:Q8_0")


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    ("outage", "cause"),
    [("offline", "HF_HUB_OFFLINE"), ("stopped", "cannot download"), ("failing", "HTTP 503")],
)
def test_without_the_hub_the_cache_serves(
    hub, published, refusal, monkeypatch, outage, cause, with_config
):
    if with_config:
        (published / "config.json").write_text("{}")
    commit = resolve_commit(REPO, None)
    names = [(REPO, None), (f"{REPO}:Q8_0", None), (f"{REPO}:{PARTS[1]}", commit)]
    online = [open_checkpoint(*each) for each in names]
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "stopped":
        hub.stop()
    else:
        hub.failures |= dict.fromkeys(
            [("LIST", REPO), ("HEAD", "config.json"), ("HEAD", PARTS[1])], 503
        )

    assert [open_checkpoint(*each) for each in names] == online
    assert cause in refusal(f"{REPO}:F16")
    assert cause in refusal(f"{REPO}:Q8_0", "other")
    max(tensor.file for tensor in online[1].tensors.values()).unlink()
    assert PARTS[1] in refusal(f"{REPO}:Q8_0")


def test_a_later_host_gets_the_same_commit_and_files(hub, published, tmp_path):
    options = EngineOptions(f"hf.co/{REPO}:q8_0", draft=REPO)
    own = open_checkpoints(options, no_progress)
    pinned, commit = pin_revisions(options, own), resolve_commit(options.model, None)
    assert (pinned.model, pinned.revision) == (f"{REPO}:{PARTS[0]}", commit)
    assert (pinned.draft, pinned.draft_revision) == (f"{REPO}:dflash-a-F16.gguf", commit)

    write_llama(tmp_path / "pushed" / "a-Q8_0.gguf", seed=3)
    hub.publish(REPO, tmp_path / "pushed")
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert [each.tensors for each in open_checkpoints(pinned, no_progress)] == [
        each.tensors for each in own
    ]
    assert files_of(open_checkpoint(options.model)) == ["a-Q8_0.gguf"]


def test_a_path_is_not_pinned(hub, published):
    cached = next(iter(open_checkpoint(REPO).tensors.values())).file
    options = EngineOptions(str(cached), draft=str(published))
    assert pin_revisions(options, open_checkpoints(options, no_progress)) == options
