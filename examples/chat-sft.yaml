# headrace train --config examples/chat-sft.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/tickets.jsonl
eval-data: examples/tickets_held_out.jsonl
out: runs/chat-sft

lora: 16
lr: 5e-4
schedule: cosine
warmup: 2
epochs: 5
batch-tokens: 1024
