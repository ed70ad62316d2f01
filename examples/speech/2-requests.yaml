# Stage 2 of 3: a request in words, with no recording, gives the task tags. The adapter learns that.
# headrace train --config examples/speech/2-requests.yaml
model: runs/speech/1/model
data: runs/speech/data/2-requests.jsonl
out: runs/speech/2

system: Listen.
lr: 1.5e-4
batch-tokens: 512
