"""Tests the names of GGUF models: paths, folders, tags on the hub, and Ollama's."""

import json

import pytest
from stores import COMMIT, NEWER, OLDER, add_to_cache, add_to_ollama, files_in, small_gguf

from forerun import ForerunError
from forerun.backends.source import Source
from forerun.formats.gguf import Gguf, peek_architecture, sampled
from forerun.formats.gguf_variants import choose, variants

LIBRARY = "registry.ollama.ai/library"
pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def labelled(tmp_path):
    """Returns the bytes of a model whose metadata says which one it is."""
    return lambda label: small_gguf(tmp_path / "made", keys={"general.name": label}).read_bytes()


@pytest.fixture
def hub(own_hub, labelled):
    mixes = ("Q4_K_M", "Q8_0", "UD-Q4_K_XL", "IQ2_XS", "Q3_K_M", "BF16")
    files = {f"m-{mix}.gguf": labelled(mix) for mix in mixes}
    own_hub.files["m", COMMIT] = files | {"mmproj-F16.gguf": b"GGUF", "config.json": b"{}"}
    return own_hub


def label_of(name, revision=None):
    source = Source.of(name, "model", None, revision)
    assert source.name == str(name)
    return source.gguf.metadata["general.name"]


def refusal(name, revision=None):
    with pytest.raises(ForerunError) as raised:
        Source.of(name, "model", None, revision)
    return str(raised.value)


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        ("m-BF16 m-F16", "f16", "m-F16"),
        ("m-Q2_K_L m-Q2_K", "Q2_K", "m-Q2_K"),
        ("m-UD-Q4_K_M m.q4_k_m", "Q4_K_M", "m.q4_k_m"),
        ("m-Q4_K_M m-UD-Q4_K_XL", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m-F16 mmproj-F16 mtp-m-F16", "F16", "m-F16"),
        ("m.Q4_K_M-imatrix m.imatrix", None, "m.Q4_K_M-imatrix"),
        ("m-Q8_0 m-imatrix-Q4_0 imatrix", "Q4_0", "m-imatrix-Q4_0"),
        ("Q6_K/m-00002-of-00002 Q6_K/m-00001-of-00002", "Q6_K", "Q6_K/m-00001-of-00002"),
        ("m-Q8_0-00001-of-00002 m-Q8_0-00002-of-00002 m-Q8_0", "Q8_0", "m-Q8_0"),
        ("a-Q8_0 b-Q8_0", "b-Q8_0.gguf", "b-Q8_0"),
        ("m-Q8_0 m-Q4_K_M", None, "m-Q4_K_M"),
        ("m-Q4_0 m-Q8_0", None, "m-Q8_0"),
        ("m-IQ1_S m-Q2_K m-Q5_K_M m-F16", None, "m-Q5_K_M"),
        ("model", None, "model"),
    ],
)
def test_what_a_tag_means(files, tag, chosen):
    offered = variants({f"{file}.gguf": size for size, file in enumerate(files.split())})
    assert choose("our/m", offered, tag).files[0] == f"{chosen}.gguf"


def test_a_tag_that_fits_two_models_is_refused():
    with pytest.raises(ForerunError, match=r"one of a-Q8_0\.gguf, b-Q8_0\.gguf"):
        choose("our/m", variants({"a-Q8_0.gguf": 1, "b-Q8_0.gguf": 2}), "Q8_0")


@pytest.mark.parametrize(
    ("name", "mix"),
    [("our/m:q8_0", "Q8_0"), ("our/m", "Q4_K_M"), ("hf.co/our/m:Q4_K_XL", "UD-Q4_K_XL")],
)
def test_only_the_file_that_is_meant_is_fetched_and_only_once(hub, caplog, name, mix):
    assert label_of(name) == mix
    assert hub.downloads == [f"m-{mix}.gguf"]
    assert f"downloading our/m:{mix}" in caplog.text
    hub.paths.clear()
    assert (label_of(name), hub.paths) == (mix, [])


def test_a_name_does_not_depend_on_what_is_cached(hub, labelled):
    hub.files["m", OLDER] = {"m-Q4_K_M.gguf": labelled("older")}
    assert label_of("our/m:Q3_K_M") == "Q3_K_M"
    for name in ("our/m:Q4_K_M@v1", "our/m@v1:Q4_K_M", "our/m@v1", f"our/m:Q4_K_M@{OLDER}"):
        assert label_of(name) == "older"
    assert label_of("our/m:Q4_K_M", "v1") == "older"
    assert label_of("our/m") == label_of("our/m:Q4_K_M") == "Q4_K_M"


def test_a_file_outlasts_a_later_download_that_moves_the_branch(hub):
    label_of("our/m:Q8_0")
    hub.files["m", NEWER], hub.branches["main"] = hub.files["m", COMMIT], NEWER
    label_of("our/m:BF16")
    go_offline(hub)
    assert label_of("our/m:Q8_0") == "Q8_0"
    assert "cannot be reached" in refusal("our/m:Q3_K_M")


def test_the_cache_is_shared_with_other_programs(hub, home, labelled):
    from huggingface_hub import hf_hub_download

    add_to_cache(home, "our/other", {"other.Q5_0.gguf": labelled("theirs")})
    assert (label_of("our/other:Q5_0"), hub.paths) == ("theirs", [])
    (path,) = Source.of("our/m:Q8_0", "model").gguf.paths
    assert hf_hub_download("our/m", "m-Q8_0.gguf", local_files_only=True) == str(path)
    go_offline(hub)
    assert label_of("our/other") == "theirs"


def test_a_repository_with_both_formats_is_a_checkpoint_unless_tagged(hub, tiny_folder):
    hub.files["m", COMMIT] |= files_in(tiny_folder)
    assert label_of("our/m:Q4_K_M") == "Q4_K_M"
    assert Source.of("our/m", "model").checkpoint


@pytest.mark.parametrize("lists", [True, False])
def test_all_parts_of_a_split_file(own_hub, tmp_path, lists):
    small_gguf(tmp_path / "split/m-F16.gguf", split_max_tensors=12)
    own_hub.files["m", COMMIT] = {f"F16/{k}": v for k, v in files_in(tmp_path / "split").items()}
    own_hub.lists = lists
    if not lists:
        assert "our/m:FILE.gguf" in refusal("our/m:F16")
    tag = "F16" if lists else "F16/m-F16-00001-of-00003.gguf"
    assert len(Source.of(f"our/m:{tag}", "model").gguf.paths) == 3
    assert len(Source.of(tmp_path / "split", "model").gguf.paths) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("our/m:Q6_K", "its tags are BF16, IQ2_XS, Q3_K_M, Q4_K_M, Q8_0, UD-Q4_K_XL"),
        ("our/m:F16", "no GGUF file with the tag 'F16'"),
        ("our/m:IQ2_XS", "no kernels for the weights of our/m:IQ2_XS: our/m:Q3_K_M would fit"),
        ("our/m:BF16", "16.3 GB of memory and 6.0 GB is available: our/m:UD-Q4_K_XL would fit"),
        ("our/m:Q8_0@v2", "no branch, tag or commit 'v2'"),
        ("our/gated:Q8_0", "is gated"),
        ("our/absent:Q8_0", "check the name"),
        ("our/m:", "should be ID, ID:TAG"),
        ("our/m:a:b", "should be ID, ID:TAG"),
        ("our/m/m-Q8_0.gguf", "write our/m:m-Q8_0.gguf"),
        ("llama3.2:3b", "ollama:llama3.2:3b"),
        ("absent.gguf", "there is no file absent.gguf"),
        ("models/absent.GGUF", "there is no file"),
    ],
)
def test_a_refusal_comes_before_any_download(hub, monkeypatch, name, words):
    sizes = {"IQ2_XS": 2, "Q3_K_M": 4, "Q4_K_M": 5, "UD-Q4_K_XL": 5.2, "Q8_0": 8.5, "BF16": 16}
    hub.sizes = {f"m-{mix}.gguf": int(size * 1e9) for mix, size in sizes.items()}
    monkeypatch.setattr("forerun.backends.source.available_memory", lambda: 6 * 10**9)
    assert words in refusal(name)
    assert not hub.downloads


def test_a_repository_of_which_nothing_would_run(hub, monkeypatch):
    monkeypatch.setattr("forerun.backends.source.available_memory", lambda: 10**6)
    assert "choose a smaller model" in refusal("our/m")
    hub.gguf = {"architecture": "mamba"}
    assert "the architecture 'mamba'" in refusal("our/m")
    assert not hub.downloads


def test_a_listing_cannot_lead_out_of_the_cache(own_hub, labelled):
    own_hub.files["m", COMMIT] = {"../../../m-Q8_0.gguf": labelled("outside")}
    assert "has no GGUF model" in refusal("our/m:Q8_0")


def test_a_folder_of_gguf_files(tmp_path):
    folder = small_gguf(tmp_path / "repo/m-Q8_0.gguf", keys={"general.name": "only"}).parent
    (folder / "mmproj-m-F16.gguf").touch()
    assert label_of(folder) == "only"
    assert "leave revision out" in refusal(folder / "m-Q8_0.gguf", "main")
    (folder / "m-Q4_0.gguf").touch()
    assert "one of m-Q4_0.gguf, m-Q8_0.gguf" in refusal(folder)


@pytest.mark.parametrize(
    ("store", "place", "name"),
    [
        (".ollama/models", f"{LIBRARY}/smol2.1/latest", "smol2.1"),
        (".ollama/models", f"{LIBRARY}/smol/1b-q4_K_M", "library/Smol:1b-q4_k_m"),
        ("service", "registry.ollama.ai/someone/smol/1b", "someone/smol:1b"),
        ("moved", "hf.co/Owner/Smol-GGUF/Q8_0", "hf.co/Owner/Smol-GGUF:Q8_0"),
        ("moved", "localhost:5000/team/smol/latest", "localhost:5000/team/smol"),
    ],
)
def test_ollamas_names(home, labelled, monkeypatch, store, place, name):
    add_to_ollama(home / store, place, model=labelled("ollama's"))
    if store == "moved":
        assert "OLLAMA_MODELS" in refusal(f"ollama:{name}")
        monkeypatch.setenv("OLLAMA_MODELS", str(home / store))
    assert label_of(f"ollama:{name}") == "ollama's"


def test_ollamas_layers(home, labelled, caplog):
    layers = {"params": b'{"top_k": 3}', "system": b"Be brief.", "template": b"{{ .Prompt }}"}
    add_to_ollama(
        home / "service", f"{LIBRARY}/m/1b", model=labelled("m"), messages=b"[]", **layers
    )
    found = Source.of("ollama:m:1b", "model").ollama
    assert (found.params, found.system, found.template) == (
        {"top_k": 3},
        "Be brief.",
        "{{ .Prompt }}",
    )
    assert "MESSAGE" in caplog.text
    assert "or use ollama:m:1b" in refusal("ollama:m")
    assert "no name of Ollama's" in refusal("ollama:../library/m:1b")


def layer(kind, digest="sha256:" + "0" * 64):
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest}


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([layer("model"), layer("adapter")], "has a LoRA adapter"),
        ([layer("tensor")], "not stored as one GGUF file"),
        (None, "has no weights on this machine"),
        ([layer("model")], "lacks its model layer"),
        ([layer("model", "sha256:../../../made")], "is damaged"),
        ([layer("model", [1])], "is damaged"),
        (["model"], "is damaged"),
    ],
)
def test_manifests_that_cannot_run(home, layers, words):
    add_to_ollama(home / "service", f"{LIBRARY}/m/latest").write_text(
        json.dumps({"layers": layers})
    )
    assert words in refusal("ollama:m")


def test_skimming_reads_a_sample_of_a_large_vocabulary(tmp_path):
    tokens = [f"t{index}" for index in range(5000)]
    path = small_gguf(tmp_path / "m.gguf", tokens=tokens)
    whole, skimmed = Gguf.read("m", path), Gguf.read("m", path, skim=True)
    read = [token for token in skimmed.metadata["tokenizer.ggml.tokens"] if token]
    assert read == [tokens[index] for index in sampled(5000)]
    assert 50 < len(read) < 100
    assert (skimmed.tensors.keys(), peek_architecture(path)) == (whole.tensors.keys(), "llama")
    data = path.read_bytes()
    at = data.index(b"t2000") - 8
    for damaged in (data[:at], data[:at] + b"\xff" * 8 + data[at + 8 :]):
        path.write_bytes(damaged)
        with pytest.raises(ForerunError, match="cut short or damaged"):
            Gguf.read("m", path, skim=True)


@pytest.mark.parametrize("name", ["our/m", "our/m:Q8_0"])
def test_a_busy_hub_is_not_taken_for_a_wrong_name(hub, name):
    hub.listing_status = 429
    assert "answered 429 for our/m: try again" in refusal(name)
