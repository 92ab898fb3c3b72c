"""Text models: ONNX ones from the hub or a folder, and endpoints."""

import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
import tokenizers
from pydantic import ValidationError

from tests.support.endpoint import Endpoint, trigram_vector
from weproxy.index.threads import SearchCancelled, SearchThreads
from weproxy.models.loading import load_model
from weproxy.models.model import ModelError, Prompt
from weproxy.models.settings import ModelSettings

MODEL = "Xenova/all-MiniLM-L6-v2"
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A dog barks.", "Größe  und\tGewicht, 東京", "no", "The quick brown fox jumps over the lazy dog. " * 3]
KEY = "sk-very-secret"


def unit(vector):
    return vector / np.linalg.norm(vector)


def assert_close(found, expected):
    np.testing.assert_allclose(found, [unit(np.asarray(vector)) for vector in expected], atol=1e-5)


def documents(model, texts, threads=None):
    return model.embed(texts, Prompt.DOCUMENT, threads)


def cancelled_threads():
    threads = SearchThreads()
    threads.cancelled.set()
    return threads


# A real model


@pytest.fixture(scope="module")
def minilm():
    return load_model(MODEL, {})


@pytest.fixture(scope="module")
def snapshot(minilm):
    return Path(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json", revision=minilm.revision[:40])).parent


@pytest.fixture(scope="module")
def ids_of(snapshot):
    tokenizer = tokenizers.Tokenizer.from_file(snapshot / "tokenizer.json").compile()
    return lambda text, limit=512: tokenizer.encode(text, padding=None, truncation=tokenizers.Truncation(limit)).ids


def test_an_export_gets_the_pooling_and_the_limit_of_its_original(minilm, snapshot, ids_of):
    import onnxruntime  # only now is its telemetry off

    session = onnxruntime.InferenceSession(snapshot / "onnx/model.onnx")

    def mean(text):
        ids = np.array([ids_of(text, 256)])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, inputs)[0][0].mean(axis=0)

    texts = [*TEXTS, "cat " * 254, "cat " * 255, "cat " * 200 + "stock market " * 100]
    units, is_cut = documents(minilm, texts)
    assert units.dtype == np.float32
    assert_close(units, map(mean, texts))
    assert is_cut.tolist() == [False] * 5 + [True] * 2


def test_a_recorded_revision_loads_without_the_network(minilm, monkeypatch):
    commits = [huggingface_hub.resolve_revision(name, local_files_only=True).resolved for name in (MODEL, ORIGINAL)]
    assert minilm.revision == "+".join(commits)
    monkeypatch.setattr("httpx2.Client.send", lambda *_, **__: pytest.fail("a request was sent"))
    again = load_model("mini", {"mini": ModelSettings(source=MODEL)}, minilm.revision)
    assert (again.name, again.revision) == ("mini", minilm.revision)
    assert_close(documents(again, ["cat dog " * 200]).units, documents(minilm, ["cat dog " * 200]).units)


def test_an_export_is_refused_while_its_original_is_out_of_reach(minilm, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"{ORIGINAL} is not cached"):
        load_model(MODEL, {}, f"{minilm.revision[:40]}+{'0' * 40}")


@pytest.mark.parametrize(("name", "complaint"), [("a b", "not in the settings"), ("", "check"), ("/no/such", "folder")])
def test_a_name_that_means_nothing_is_refused(name, complaint):
    with pytest.raises(ModelError, match=complaint):
        load_model(name, {})


def test_no_library_is_imported_before_a_model_is_loaded():
    code = """
import os, sys, weproxy.models.settings
assert "numpy" not in sys.modules
import weproxy.models.loading
assert not {"onnxruntime", "tokenizers", "huggingface_hub", "httpx2"} & sys.modules.keys()
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
"""
    assert subprocess.run([sys.executable, "-c", code], env={}).returncode == 0


# Folders, with the real tokenizer and a graph that only looks tokens up

TABLE = np.random.default_rng(0).normal(size=(30522, 8)).astype(np.float32)


def write_graph(path, inputs=("input_ids", "attention_mask"), outputs=("last_hidden_state",), **saving):
    """Any output but the tokens' is minus the vector of the token after [CLS]."""
    make, types = onnx.helper, onnx.TensorProto
    nodes = [make.make_node("Gather", ["table", "input_ids"], ["tokens"])]
    nodes.append(make.make_node("Gather", ["tokens", "one"], ["first"], axis=1))
    results = []
    for name in outputs:
        per_token = name == "last_hidden_state"
        nodes.append(make.make_node(*(("Identity", ["tokens"]) if per_token else ("Neg", ["first"])), [name]))
        results.append(make.make_tensor_value_info(name, types.FLOAT, ["n", "length", 8] if per_token else ["n", 8]))
    given = [make.make_tensor_value_info(name, types.INT64, ["n", "length"]) for name in inputs]
    weights = [onnx.numpy_helper.from_array(TABLE, "table"), onnx.numpy_helper.from_array(np.array(1), "one")]
    graph = make.make_graph(nodes, "lookup", given, results, weights)
    path.parent.mkdir(exist_ok=True)
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), path, **saving)


@pytest.fixture
def folder(tmp_path, snapshot):
    def make(pooling=None, transformer=None, prompts=None, modules=(), graph="onnx/model.onnx", **graph_options):
        path = tmp_path / "model"
        (path / "1_Pooling").mkdir(parents=True)
        shutil.copy(snapshot / "tokenizer.json", path)
        write_graph(path / graph, **graph_options)
        kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(modules, "2")
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": place} for kind, place in kinds.items()]
        configs = {
            "config.json": {"max_position_embeddings": 64},
            "tokenizer_config.json": {"model_max_length": int(1e30)},
            "modules.json": None if pooling is None else listed,
            "1_Pooling/config.json": pooling,
            "sentence_bert_config.json": transformer,
            "config_sentence_transformers.json": prompts,
        }
        for name, config in configs.items():
            if config is not None:
                (path / name).write_text(json.dumps(config))
        return path

    return make


def load(path, **settings):
    return load_model("mine", {"mine": ModelSettings(source=str(path), **settings)})


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda tokens: tokens.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[0]),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.max(0)),
        ({"pooling_mode_weightedmean_tokens": True}, lambda tokens: np.arange(1, len(tokens) + 1) @ tokens),
        ({"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}, lambda t: np.r_[t.max(0), t[-1]]),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
        ({"pooling_mode": ["mean_sqrt_len_tokens", "cls"]}, lambda t: np.r_[t.sum(0) / len(t) ** 0.5, t[0]]),
    ],
)
def test_tokens_are_pooled_as_the_model_says(folder, ids_of, pooling, pool):
    assert_close(documents(load(folder(pooling)), TEXTS).units, [pool(TABLE[ids_of(text)]) for text in TEXTS])


@pytest.mark.parametrize(
    ("config", "settings", "query", "document"),
    [
        ({"prompts": {"query": "ask: ", "document": "", "passage": "tell: "}}, {}, "ask: ", "tell: "),
        ({"prompts": {"any": "say: "}, "default_prompt_name": "any"}, {}, "say: ", "say: "),
        ({"prompts": {"query": "ask: ", "document": ""}, "default_prompt_name": "query"}, {}, "ask: ", ""),
        ({"prompts": {"query": "ask: "}}, {"query_prompt": "", "document_prompt": "mine: "}, "", "mine: "),
    ],
)
def test_prompts_come_from_the_model_or_the_settings(folder, ids_of, config, settings, query, document):
    model = load(folder({}, prompts=config), **settings)
    for prompt, prefix in ((Prompt.QUERY, query), (Prompt.DOCUMENT, document)):
        assert_close(model.embed(["a dog"], prompt).units, [TABLE[ids_of(prefix + "a dog")].mean(0)])


def test_a_prompt_can_be_left_out_of_the_pooling(folder, ids_of):
    outputs = ["last_hidden_state", "sentence_embedding"]
    model = load(folder({"include_prompt": False}, outputs=outputs), query_prompt="ask: ")
    assert_close(model.embed(["a dog"], Prompt.QUERY).units, [TABLE[ids_of("a dog")[1:]].mean(0)])
    assert_close(model.embed(["a dog"], Prompt.DOCUMENT).units, [TABLE[ids_of("a dog")].mean(0)])


def test_texts_are_put_in_lower_case_if_the_model_says_so(folder, ids_of):
    path = folder({}, {"do_lower_case": True})
    tokenizer = json.loads((path / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_close(documents(load(path), ["A DOG"]).units, [TABLE[ids_of("a dog")].mean(0)])


@pytest.mark.parametrize(("transformer", "limit"), [(None, 64), ({"max_seq_length": 16}, 16)])
def test_cutting_characters_first_changes_no_token(folder, ids_of, transformer, limit):
    texts = ["one two three " * 500, " " * 20_000 + "late words " * 50, ("x" * 120 + " ") * 70, "東京" * 4000]
    units, is_cut = documents(load(folder({}, transformer)), texts)
    assert_close(units, [TABLE[ids_of(text, limit)].mean(0) for text in texts])
    assert is_cut.all()


def test_huge_texts_are_cheap(folder):
    model, texts = load(folder()), ["some words " * 10**6, "x" * 10**7, " " * 10**7 + "x"] * 10
    start = time.thread_time()
    assert documents(model, texts).is_cut.all()
    assert time.thread_time() - start < 1


def test_blank_texts_have_no_vector(folder):
    model = load(folder(), document_prompt="tell: ")
    units, is_cut = documents(model, ["", "dog", " \n\u2003"])
    assert units.any(axis=1).tolist() == [False, True, False]
    assert not is_cut.any()
    assert documents(model, []).units.shape == (0, 8)


def test_many_texts_keep_their_order_on_several_threads(folder, ids_of):
    model = load(folder({}, {"max_seq_length": 8192}))  # so that few are sorted at once
    texts = [f"{number} " * (1 + number * 7 % 40) for number in range(400)]
    expected = [TABLE[ids_of(text)].mean(0) for text in texts]
    with ThreadPoolExecutor(3) as callers:
        for units, _ in callers.map(lambda _: documents(model, texts, SearchThreads(lambda: 2)), range(3)):
            assert_close(units, expected)
    with pytest.raises(SearchCancelled):
        documents(model, texts, cancelled_threads())


def test_a_graph_that_pools_for_itself_may_hold_other_modules(folder, ids_of):
    model = load(folder({}, modules=["Dense"], outputs=["last_hidden_state", "sentence_embedding"]))
    assert_close(documents(model, TEXTS).units, [-TABLE[ids_of(text)[1]] for text in TEXTS])


def test_the_revision_of_a_folder_follows_the_files_that_decide_the_vectors(folder, tmp_path, ids_of):
    inputs = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    path = folder({}, graph="model.onnx", inputs=inputs, save_as_external_data=True, location="weights")
    model = load_model(str(path), {})
    assert_close(documents(model, ["a dog"]).units, [TABLE[ids_of("a dog")].mean(0)])
    (path / "README.md").write_text("notes")
    assert load(shutil.copytree(path, tmp_path / "copy")).revision == model.revision
    (path / "weights").write_bytes((-TABLE).tobytes())
    other_weights = load(path).revision
    (path / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert len({model.revision, other_weights, load(path).revision}) == 3


def test_weights_in_another_file_are_found_through_the_links_of_the_hubs_cache(folder, tmp_path, ids_of):
    path = folder(save_as_external_data=True, location="model.onnx_data")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list((path / "onnx").iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert_close(documents(load(path), ["a dog"]).units, [TABLE[ids_of("a dog")].mean(0)])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"graph": "other.onnx"}, "neither model.onnx nor.*export"),
        ({"pooling": {}, "modules": ["Dense"]}, "lacks the module Dense"),
        ({"pooling": {"pooling_mode": "median"}}, "median, is not supported"),
        ({"outputs": ["logits"]}, "gives no embeddings"),
        ({"inputs": ["input_ids", "attention_mask", "pixels"]}, "takes .*pixels"),
        ({"transformer": {"max_seq_length": "long"}}, "sentence_bert_config.json is not valid"),
        (
            {
                "pooling": {"include_prompt": False},
                "prompts": {"prompts": {"query": "a"}},
                "outputs": ["sentence_embedding"],
            },
            "cannot leave the prompt out",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused(folder, options, complaint):
    with pytest.raises(ModelError, match=f'model "mine" cannot be loaded: .*{complaint}'):
        load(folder(**options))


@pytest.mark.parametrize("name", ["onnx/model.onnx", "tokenizer.json", "1_Pooling/config.json", "config.json"])
def test_a_damaged_or_missing_file_is_refused(folder, name):
    path = folder({})
    (path / name).write_text("{ damaged")
    with pytest.raises(ModelError, match="again"):
        load(path)
    (path / name).unlink()
    with pytest.raises(ModelError, match="cannot be loaded"):
        load(path)


# Endpoints


@pytest.fixture
def endpoint():
    with Endpoint(key=KEY) as running:
        yield running


def remote(endpoint, **settings):
    return load_model("far", {"far": ModelSettings(**{"url": endpoint.url, "model": "m", "key": KEY} | settings)})


def assert_fails(model, complaint):
    with pytest.raises(ModelError, match=f'model "far".*{complaint}') as caught:
        documents(model, ["private words", "more"])
    assert not any(secret in str(caught.value) for secret in ("127.0.0.1", KEY, "private"))
    assert KEY not in caught.value.detail


def test_an_endpoint_gets_batches_and_its_replies_are_put_in_order(endpoint):
    endpoint.edit = lambda data: data[::-1]
    model = remote(endpoint, batch_size=3, query_prompt="ask: ", dimensions=32, revision="b")
    units, is_cut = model.embed([" ", *TEXTS], Prompt.QUERY)
    assert_close(units[1:], [trigram_vector("ask: " + text)[:32] for text in TEXTS])
    assert not units[0].any() and not is_cut.any()
    assert [len(request["input"]) for request in endpoint.requests] == [3, 1]
    assert model.revision == "m+32+b"


def test_long_texts_are_cut_and_sent_in_smaller_batches(endpoint):
    endpoint.embed = lambda text: [len(text), 1]
    assert documents(remote(endpoint), ["é" * 10**6] * 5 + ["a"]).is_cut.tolist() == [True] * 5 + [False]
    assert [[*map(len, request["input"])] for request in endpoint.requests] == [[32_000] * 4, [32_000, 1]]


def test_no_texts_still_have_a_width(endpoint):
    assert documents(remote(endpoint), []).units.shape == (0, 64)


def test_a_refused_text_does_not_block_its_batch(endpoint):
    endpoint.refuses = lambda text: len(text) > 300 or "banned" in text
    long = "many different words " * 40
    units, is_cut = documents(remote(endpoint), ["one", long, "banned " * 30, "two"])
    assert_close(units[[0, 1, 3]], map(trigram_vector, ["one", long[:210], "two"]))
    assert not units[2].any()
    assert is_cut.tolist() == [False, True, True, False]


def test_a_500_for_a_long_text_counts_as_a_refusal(endpoint):
    endpoint.statuses.append((500, {}, "input is too large to process. increase the physical batch size"))
    assert documents(remote(endpoint), ["word " * 100]).is_cut.all()


def test_an_endpoint_that_refuses_everything_gives_no_zero_rows(endpoint):
    model = remote(endpoint)
    documents(model, ["it has worked before"])
    endpoint.status = 400
    assert_fails(model, "refuses every text")


@pytest.mark.parametrize(
    ("switches", "complaint", "requests"),
    [
        ({"key": "another"}, "refuses the key", 1),
        ({"is_down": True}, "cannot be reached", 0),
        ({"status": (503, {}, f"no room for {KEY}")}, "HTTP 503", 3),
        ({"status": 404}, "HTTP 404", 1),
        ({"status": (429, {}, "insufficient_quota")}, "quota", 1),
        ({"status": (429, {"Retry-After": "3600"})}, "limits the rate", 1),
        ({"status": (429, {"Retry-After": formatdate(time.time() + 86400, usegmt=True)})}, "limits the rate", 1),
        ({"edit": lambda data: data[:1]}, "one vector for each", 1),
        ({"edit": lambda data: [data[0], data[0]]}, "one vector for each", 1),
        ({"edit": lambda data: "text"}, "one vector for each", 1),
        ({"embed": lambda text: [1] * len(text)}, "one vector for each", 1),
        ({"embed": lambda text: [1, np.nan]}, "one vector for each", 1),
    ],
)
def test_an_endpoints_failure_is_explained(endpoint, switches, complaint, requests):
    vars(endpoint).update(switches)
    assert_fails(remote(endpoint), complaint)
    assert len(endpoint.requests) == requests


@pytest.mark.parametrize("switch", [{"delay": 60}, {"drip": 0.05}])
def test_a_slow_endpoint_is_given_up(endpoint, switch):
    vars(endpoint).update(switch)
    start = time.monotonic()
    assert_fails(remote(endpoint, timeout=0.2), "did not answer in 0.2 s")
    assert time.monotonic() - start < 5


def test_another_width_is_an_error(endpoint):
    assert_fails(remote(endpoint, dimensions=100), "64 dimensions in place of 100")


def test_a_retry_waits_as_long_as_the_endpoint_asks(endpoint):
    endpoint.statuses.append((429, {"Retry-After": "1"}))
    model, start = remote(endpoint), time.monotonic()
    assert_close(documents(model, ["dog"]).units, [trigram_vector("dog")])
    assert time.monotonic() - start >= 1


def test_cancelling_ends_the_wait_for_a_retry(endpoint):
    endpoint.status = (429, {"Retry-After": "20"})
    model, threads, start = remote(endpoint), SearchThreads(), time.monotonic()
    threading.Timer(0.3, threads.cancelled.set).start()
    with pytest.raises(SearchCancelled):
        documents(model, ["dog"], threads)
    assert time.monotonic() - start < 10
    with pytest.raises(SearchCancelled):
        documents(model, ["cat"], threads)
    assert "cat" not in endpoint.texts


def test_texts_go_nowhere_but_to_the_url(endpoint, monkeypatch):
    with Endpoint() as other:
        for variable in ("http_proxy", "all_proxy", "OPENAI_BASE_URL", "OPENAI_API_KEY"):
            monkeypatch.setenv(variable, other.url)
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        endpoint.key, endpoint.status = None, (307, {"Location": f"{other.url}/embeddings"})
        assert_fails(remote(endpoint, key=None), "redirects")
    assert not other.texts
    assert "Authorization" not in endpoint.headers[0]


def test_the_key_can_come_from_a_variable(endpoint, monkeypatch):
    with pytest.raises(ModelError, match="is not set"):
        remote(endpoint, key=None, key_variable="KEY_OF_FAR")
    monkeypatch.setenv("KEY_OF_FAR", KEY + "\n")
    assert documents(remote(endpoint, key=None, key_variable="KEY_OF_FAR"), ["dog"]).units.any()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "either source"),
        ({"source": "a/b", "key": KEY}, "only an endpoint takes key"),
        ({"url": "http://localhost/v1"}, "give model"),
        ({"url": "localhost/v1", "model": "m"}, "valid URL"),
        ({"url": f"http://me:{KEY}@localhost/v1", "model": "m"}, "no login"),
        ({"url": "http://localhost/v1", "model": "m", "key": KEY, "key_variable": "K"}, "either key"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, complaint):
    with pytest.raises(ValidationError, match=complaint) as caught:
        ModelSettings(**settings)
    assert KEY not in str(caught.value)
