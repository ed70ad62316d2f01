# Stage 3 of 3: each answer is preferred to the same one in Simplified characters.
# headrace train --config examples/language/3-dpo.yaml
# headrace eval runs/language/3/model PROMPTS --script Hant
model: runs/language/2/model
data: examples/language/pairs.jsonl
out: runs/language/3

objective: dpo
beta: 0.1
lr: 1e-5
batch-tokens: 2048
