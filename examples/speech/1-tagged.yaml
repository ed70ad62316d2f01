# Stage 1 of 3: a recording and task tags give the answer. The projector learns, and an adapter
# on the frozen language model, without which a small corpus takes far longer to line up.
# headrace train --config examples/speech/1-tagged.yaml
model: runs/speech/0
data: runs/speech/data/1-tagged.jsonl
out: runs/speech/1

# The template's own system message would be a third of each example.
system: Listen.
tune: projector,llm
lora: 16
# The projector needs a lower rate than the adapter, which a larger alpha makes up for.
lora-alpha: 64
lr: 2.5e-4
warmup: 50
weight-decay: 0.01
clip: 5
epochs: 10
batch-tokens: 512
