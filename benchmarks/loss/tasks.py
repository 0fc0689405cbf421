"""The training tasks on which the loss is measured: a model, its texts and an inner optimizer."""

import json
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

LENGTH, HELD_OUT = 64, 256
"""The tokens in a sequence, and the sequences of each text that are held out."""
HUB = {
    "pythia-14m": "EleutherAI/pythia-14m",
    "pythia-70m": "EleutherAI/pythia-70m",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M",
    "distilgpt2": "distilbert/distilgpt2",
}


@dataclass(frozen=True)
class Task:
    """One run of AdamW, or of another optimizer, with clipping, a warm-up and a linear decay."""

    model: str
    lr: float
    vocabulary: int = 4096
    """How many of the commonest tokens the model keeps, to be fast. 0 keeps them all."""
    islands: int = 2
    steps: int = 256
    batch: int = 4
    """The sequences that an island takes in a step."""
    texts: tuple[str, ...] = ("maths",)
    """The islands take these in turn."""
    sizes: tuple[float, ...] = ()
    """The amount of data at each island, if that is not equal."""
    sync_every: int = 8
    warmup: float = 0.05
    decay: float = 0.0
    optimizer: str = "adamw"
    lora: int = 0
    scratch: bool = False
    seed: int = 0
    bf16: bool = False
    """Whether the weights begin as BF16 values, and training computes in BF16."""

    def rate(self, step, steps=None):
        """The learning rate of a step, over the peak rate."""
        steps = steps or self.steps
        return min((step + 1) / max(self.warmup * steps, 1), 1 - step / steps)

    def load(self, folder):
        """The model in FP32, each island's batches, and the held-out sequences of every text."""
        saved = torch.load(path_of(folder, self.model, self.vocabulary))
        torch.manual_seed(self.seed)
        config = transformers.AutoConfig.for_model(**saved["config"])
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager"
        )
        if not self.scratch:
            model.load_state_dict(
                dict(zip(model.state_dict(), saved["weights"].values(), strict=True))
            )
        for parameter in model.parameters() if self.bf16 else ():
            parameter.detach().copy_(parameter.detach().bfloat16())
        if self.lora:
            import peft

            adapter = peft.LoraConfig(
                r=self.lora, lora_alpha=self.lora, target_modules="all-linear"
            )
            model = peft.get_peft_model(model, adapter)
        rows = {name: tokens.long() for name, tokens in saved["texts"].items()}
        held_out = {name: each[:HELD_OUT] for name, each in rows.items()}
        return model.eval(), self._batches(rows), held_out

    def _batches(self, rows):
        """A tensor of islands, steps, sequences and tokens. No sequence is in it twice."""
        order = torch.Generator().manual_seed(self.seed)
        shares = {}
        for name in self.texts:
            shuffled = rows[name][HELD_OUT:][
                torch.randperm(len(rows[name]) - HELD_OUT, generator=order)
            ]
            shares[name] = iter(shuffled.split(self.steps * self.batch))
        taken = [next(shares[self.texts[i % len(self.texts)]]) for i in range(self.islands)]
        return torch.stack(taken).view(self.islands, self.steps, self.batch, -1)


def losses(logits, rows):
    """The mean loss of each sequence, given the logits for all its tokens but the last."""
    each = torch.nn.functional.cross_entropy(
        logits.flatten(0, -2), rows[..., 1:].flatten(), reduction="none"
    )
    return each.view(logits.shape[:-1]).mean(-1)


def path_of(folder, model, vocabulary):
    return Path(folder, f"{model}-{vocabulary or 'whole'}.pt")


def prepare(folder, model, vocabulary, gsm8k, plays):
    """Write a model and the tokens of three texts to one file, which then needs no network."""
    problems = map(json.loads, Path(gsm8k).read_text(encoding="utf-8").splitlines())
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = {
        "maths": "\n\n".join(f"{each['question']}\n{each['answer']}" for each in problems),
        "plays": Path(plays).read_text(encoding="utf-8"),
        "code": "".join(path.read_text(encoding="utf-8")[:9000] for path in sources),
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB[model])
    tokens = {name: torch.tensor(tokenizer(text)["input_ids"]) for name, text in texts.items()}
    network = transformers.AutoModelForCausalLM.from_pretrained(HUB[model])
    if vocabulary:
        tokens = _cut_vocabulary(network, tokens, vocabulary)
    order, rows = torch.Generator().manual_seed(0), {}
    for name, each in tokens.items():
        whole = each.unfold(0, LENGTH + 1, LENGTH + 1)
        rows[name] = whole[torch.randperm(len(whole), generator=order)].to(torch.uint16)
    config = json.loads(network.config.to_json_string(use_diff=False))
    saved = {"config": config, "weights": network.state_dict(), "texts": rows}
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(saved, path_of(folder, model, vocabulary))


def _cut_vocabulary(network, tokens, size):
    """Keep the commonest tokens in the model, and take all others out of the texts."""
    layers = network.get_input_embeddings(), network.get_output_embeddings()
    width = len(layers[0].weight)
    shares = sum(each.bincount(minlength=width) / len(each) for each in tokens.values())
    kept = shares.topk(size).indices.sort().values
    for layer, weight in [(layer, layer.weight.data[kept]) for layer in layers]:
        layer.weight.data = weight
    network.config.update({"vocab_size": size, "bos_token_id": 0, "eos_token_id": 0})
    return {name: torch.searchsorted(kept, t[torch.isin(t, kept)]) for name, t in tokens.items()}
