# Stage 1 of 3: a recording and task tags give the answer. Only the projector learns.
# headrace train --config examples/speech/1-tagged.yaml
model: runs/speech/0
data: runs/speech/data/1-tagged.jsonl
out: runs/speech/1

# The template's own system message would be a third of each example.
system: Listen.
tune: projector
lr: 1e-3
warmup: 20
weight-decay: 0.01
clip: 5
epochs: 8
batch-tokens: 512
