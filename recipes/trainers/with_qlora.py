"""QLoRA as a site: bitsandbytes holds the model in four bits, and only the adapters are synced.

python with_qlora.py runs/qlora/bucket east &
python with_qlora.py runs/qlora/bucket west
diloco-sparse report runs/qlora
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from diloco_sparse import Bucket
from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback

parser = argparse.ArgumentParser()
parser.add_argument("bucket", help="a folder or a URL")
parser.add_argument("name", help="this site's")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()

tokens = hf.AutoTokenizer.from_pretrained(args.model)("".join(topics.values())).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 64, 64)]

nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = hf.AutoModelForCausalLM.from_pretrained(args.model, quantization_config=nf4)
for layer in base.modules():  # On some CPUs, an evaluation would repack the weights for inference.
    layer.support_avx512bf16_for_cpu = False
hf.set_seed(0)  # Adapters start at random. With one seed, no site has to take another's.
adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

settings = {"max_steps": 20, "learning_rate": args.lr, "optim": "adamw_8bit"}
settings |= {"eval_strategy": "steps", "eval_steps": 8, "eval_on_start": True}
bucket = Bucket(args.bucket, min_islands=2)
trainer = hf.Trainer(
    get_peft_model(prepare_model_for_kbit_training(base), adapters),
    hf.TrainingArguments(f"runs/qlora/{args.name}", bf16=torch.cuda.is_available(), **settings),
    train_dataset=rows[32:],
    eval_dataset=rows[:32],
    callbacks=[SparseDiLoCoCallback(bucket, sync_every=8, name=args.name)],
)
trainer.train()
print(f"held-out loss {trainer.evaluate()['eval_loss']:.6f}")
