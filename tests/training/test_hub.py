"""Models by their names, on a machine with an empty cache. The Hub is a stand-in."""

import hashlib
import io
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory
from rich.console import Console
from transformers import AutoConfig, AutoModelForCausalLM

from diloco_recipes.config import load_config
from diloco_recipes.experiment import prepare
from diloco_recipes.models import build_model, build_tokenizer

COMMIT = "a" * 40


@pytest.fixture
def requests(monkeypatch):
    """Serves the folder `hub` as nobody/tiny to the Hub's own client, and lists what it asks."""
    asked = []

    def answer(request):
        asked.append(path := request.url.path)
        files, headers = sorted(Path("hub").iterdir()), {"X-Repo-Commit": COMMIT}
        if path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            tree = [{"type": "file", "path": f.name, "size": 1, "oid": COMMIT} for f in files]
            return httpx2.Response(200, json=tree)
        if path.startswith("/api/") and "/tree/" not in path:
            siblings = [{"rfilename": file.name} for file in files]
            info = {"id": "nobody/tiny", "sha": COMMIT, "siblings": siblings}
            return httpx2.Response(200, json=info)
        if (file := Path("hub", Path(path).name)) not in files:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha256(content := file.read_bytes()).hexdigest()
        return httpx2.Response(200, headers=headers, content=content)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield asked
    set_client_factory(default_client_factory)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3", "gemma3_text"])
def test_a_model_is_downloaded_with_its_tokenizer_and_then_loads_offline(
    tiny, tokenizer, requests, monkeypatch, family
):
    """From a folder that has only the model, transformers gives these an empty tokenizer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 400}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).save_pretrained("hub")
    tokenizer.save_pretrained("hub")
    config = load_config([*tiny, "model=nobody/tiny"])
    corpus = prepare(config, "compare", Console(file=io.StringIO())).corpus
    assert corpus.count > 100

    requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert build_model(config).config.model_type == family
    assert len(build_tokenizer(config)) >= len(tokenizer)
    assert not requests
