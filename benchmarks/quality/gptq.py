"""llm-compressor's GPTQ, for an interpreter that has it.

    python gptq.py MODEL OUT GROUP TEXT CHUNKS

With 0 chunks it rounds plainly.
"""

import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

name, out, group, text, count = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
ids = tokenizer(Path(text).read_text())["input_ids"]
chunks = [ids[512 * k : 512 * (k + 1)] for k in range(int(count))]
weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": int(group)}
groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
recipe = (GPTQModifier if chunks else QuantizationModifier)(
    config_groups=groups, ignore=["lm_head"]
)
data = Dataset.from_dict({"input_ids": chunks, "attention_mask": [[1] * 512] * len(chunks)})
sizes = {"dataset": data, "max_seq_length": 512, "num_calibration_samples": len(chunks)}
oneshot(model=model, recipe=recipe, output_dir=out, **(sizes if chunks else {}))
