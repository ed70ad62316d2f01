# Stage 2 of 3: chats that answer in it. The adapter of stage 1 trains on.
# headrace train --config examples/language/2-sft.yaml
model: runs/language/1/model
data: examples/language/chats.jsonl
out: runs/language/2

lr: 3e-4
schedule: cosine
batch-tokens: 1024
