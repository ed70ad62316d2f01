# Stage 3 of 3: a recording and a request give the tags, and then the answer.
# The adapter trains on, with the projector and the encoder.
# headrace train --config examples/speech/3-free-form.yaml
# headrace generate runs/speech/3/model "What did they say?" --audio FILE --system Listen.
model: runs/speech/2/model
data: runs/speech/data/3-free-form.jsonl
out: runs/speech/3

system: Listen.
tune: encoder:full,projector,llm
# The answer's form is new, so the first gradients are large. At a full rate they would move the
# encoder's output away from all that the projector has learned.
lr: 5e-5
warmup: 200
weight-decay: 0.01
clip: 5
epochs: 3
batch-tokens: 512
