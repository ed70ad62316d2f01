# headrace train --config examples/tool-calling.yaml
# `headrace data` with this file shows how the model's template spells the tools and the calls.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/tool_calls.jsonl
out: runs/tool-calling

lora: 16
# A model that was not tuned for tools has never written its template's tokens for them.
lora-tokens: template
lr: 1e-3
schedule: cosine
warmup: 2
epochs: 3
batch-tokens: 1024
