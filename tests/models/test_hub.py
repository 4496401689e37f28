"""Models by their names on the hub, which a local server stands in for."""

import hashlib
import http.server
import json
import re
import threading

import pytest
import transformers
from checkpoints import save_with_tokenizer, tiny_llama
from gguf_models import write_model
from huggingface_hub import constants, hf_api, snapshot_download
from model_files import lowp, refusal

import lowp_sycl as lp
from lowp_sycl import nn

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as the repositories of "org"."""

    def do_GET(self):
        if not (request := re.match(r"(/api/models)?/org/(\w+)([^?]*)", self.path)):
            return self.answer(404)
        api, name, rest = request.groups()
        folder = self.server.root / name
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        wanted = rest.split("/", 3)[-1]
        if not files:
            self.answer(401, error="RepoNotFound")
        elif api and rest.startswith("/tree"):
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": self.digest(data)}
                for path, data in files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif api:
            self.answer(200, json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode())
        elif name == "gated" and wanted != "README.md":
            self.answer(401, error="GatedRepo")
        elif wanted in files:
            self.answer(200, files[wanted])
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def digest(self, data):
        return hashlib.sha1(data).hexdigest()

    def answer(self, status, data=b"", error=None):
        self.send_response(status)
        headers = {"Content-Length": len(data), "ETag": self.digest(data), "X-Repo-Commit": COMMIT}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """The folder that the hub serves. The cache is empty, and no token is sent."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, address = tmp_path / "hub", f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        # transformers keeps a client, with the address that the hub had at its first use.
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.root
        server.shutdown()


def publish(folder):
    save_with_tokenizer(tiny_llama(), folder)
    (folder / "README.md").write_text("the model card")
    return folder


def last_line(capsys, name):
    assert lowp("quantize", name, "out", "int8") == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_what_transformers_cached_loads_offline(repositories, tmp_path, monkeypatch, capsys):
    publish(repositories / "model")
    transformers.AutoModelForCausalLM.from_pretrained("org/model")
    transformers.AutoTokenizer.from_pretrained("org/model")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert lowp("quantize", "org/model", "unlisted", "int8") == 0
    assert "the hub's cache lacks README.md" in capsys.readouterr().err
    # This leaves the list of all files in the cache, as a download of several shards does.
    snapshot_download("org/model", allow_patterns="config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert nn.from_pretrained("org/model").name_or_path == "org/model"
    assert lowp("quantize", "org/model", "out", "int8") == 0
    assert "the hub's cache lacks README.md" in capsys.readouterr().err
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert "cannot be reached" in refusal(capsys, "quantize", "org/other", "other", "int8")


def test_a_gated_or_private_model_asks_to_log_in(repositories, capsys):
    publish(repositories / "gated")
    for _ in range(2):
        assert re.search("org/gated: the model is gated.*log in", last_line(capsys, "org/gated"))
    assert re.search("no public model of that name.*log in", last_line(capsys, "org/private"))


def test_a_repository_with_only_bin_files(repositories, tmp_path, capsys):
    folder = publish(repositories / "old")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    line = last_line(capsys, "org/old")
    assert "org/old: the repository has no .safetensors weights" in line
    assert str(tmp_path) not in line and not list((tmp_path / "cache").rglob("*.bin"))


def test_a_module_of_sentence_transformers_in_a_bin_file_is_fetched(repositories, tmp_path):
    folder = publish(repositories / "model")
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense" / "pytorch_model.bin").write_text("weights")
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    assert lowp("quantize", "org/model", "out", "int8") == 0
    assert (tmp_path / "out" / "2_Dense" / "pytorch_model.bin").read_text() == "weights"


def test_a_gguf_by_its_name_or_its_repositorys(repositories, tmp_path, monkeypatch):
    for name in "one", "many/small":
        (repositories / name).mkdir(parents=True)
    write_model(repositories / "one" / "model.gguf")
    write_model(repositories / "many" / "small" / "split.gguf", split_max_tensors=12)
    write_model(repositories / "many" / "unwanted.gguf")
    split = "org/many/small/split-00001-of-00002.gguf"
    with pytest.raises(lp.LowpValueError, match=r"00001-of-00002\.gguf', 'unwanted\.gguf'"):
        nn.from_pretrained("org/many")
    with pytest.raises(lp.LowpValueError, match=r"org/one has no file absent\.gguf"):
        nn.from_pretrained("org/one/absent.gguf")
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for name in "org/one", split:
            assert nn.from_pretrained(name).name_or_path == name
            assert nn.load_tokenizer(name).eos_token == "<|endoftext|>"
    assert not list((tmp_path / "cache").rglob("unwanted.gguf"))


def test_a_tokenizer_comes_without_the_weights(repositories, tmp_path):
    publish(repositories / "model")
    assert nn.load_tokenizer("org/model")("w3").input_ids == [3]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_a_saved_model_gets_its_tokenizer_from_the_hub(repositories, tmp_path, monkeypatch):
    expected = (publish(repositories / "model") / "tokenizer.json").read_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="no tokenizer was found"):
        nn.save_pretrained(model, "uncached")
    for name, is_offline in ("fetched", False), ("cached", True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        nn.save_pretrained(model, name)
        assert (tmp_path / name / "tokenizer.json").read_bytes() == expected
