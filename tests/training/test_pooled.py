"""The arms of a comparison, and the held-out text that they are judged on."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from diloco_recipes.config import load_config
from diloco_recipes.corpus import ENOUGH_TOKENS, Batch, Cursor, load_data
from diloco_recipes.island import learning_rate
from diloco_recipes.models import build_model, load_model
from diloco_recipes.schema import arms_of
from diloco_recipes.sites import DataShare
from tests.support.islands import flat
from tests.training.runs import train_here


@pytest.mark.parametrize("streaming", [False, True])
def test_pooled_is_one_adamw_on_the_batches_of_all_islands(tiny, in_process, streaming):
    model = load_config(tiny).model
    AutoConfig.from_pretrained(model, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).save_pretrained(
        "."
    )
    rows = ({"prompt": f"{n} squared is", "completion": f" {n * n}"} for n in range(300))
    Path("d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [*tiny, "model=config.json", f"tokenizer={model}", "from_scratch=true", "rounds=2"]
    settings += ["data.train=d.jsonl", "data.mask_prompts=true", f"data.streaming={streaming}"]
    settings += ["sync_every=[2,4]", "fragments=2", "inner.schedule=cosine", "outer.lr=0.5"]
    config = load_config(settings)
    train_here(arms_of(config)[0], "pooled")

    corpus, plain = load_data(config), build_model(config)
    cursors = [Cursor(corpus.train, 0), Cursor(corpus.train, 0)]

    def batch(island, step):
        if streaming:
            return Batch.of(cursors[island].take(2, island, 2))
        return Batch.of(corpus.train[DataShare(island, 2).indices(corpus.count, step, 2, seed=0)])

    adamw = torch.optim.AdamW(plain.parameters(), weight_decay=0)
    for step in range(4):
        batches = batch(0, step), batch(1, 2 * step), batch(1, 2 * step + 1)
        input_ids, labels = map(torch.cat, zip(*batches, strict=True))
        plain(input_ids=input_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        adamw.param_groups[0]["lr"] = learning_rate(config, step, 2)
        adamw.step()
        adamw.zero_grad()
    trained = flat(load_model("./pooled/model").parameters())
    torch.testing.assert_close(trained, flat(plain.parameters()), atol=2e-5, rtol=0)


def test_dense_takes_the_papers_outer_step_unless_the_user_sets_one():
    def outer_rates(*settings):
        arms = arms_of(load_config(["compressors=[visible,topk]", *settings]))
        return {arm.arm: (arm.outer_settings() or {}).get("lr") for arm in arms}

    assert outer_rates() == {"pooled": None, "dense": 0.7, "visible": None, "topk": None}
    assert outer_rates("outer.lr=2") == {"pooled": None, "dense": 2, "visible": 2, "topk": 2}


def test_a_comparison_holds_out_enough_for_its_verdict_but_at_most_a_fifth(tiny):
    def corpus(*settings):
        return load_data(load_config([*tiny, *settings]), for_verdict=True)

    row = json.dumps({"prompt": "a long question, and then", "completion": " a short answer"})
    Path("d.jsonl").write_text(f"{row}\n" * 6000)
    masked = corpus("data.train=d.jsonl", "data.mask_prompts=true")
    assert ENOUGH_TOKENS <= masked.held_out_size < 1.1 * ENOUGH_TOKENS
    short = corpus()
    assert len(short.held_out) == (short.count + len(short.held_out)) // 5
    assert len(corpus("data.held_out_sequences=3").held_out) == 3
    assert len(load_data(load_config(tiny)).held_out) == 8
