# Stage 1 of 3: plain text in the language, here Traditional Chinese.
# headrace train --config examples/language/1-pretrain.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/language/text.txt
out: runs/language/1

# A language is more to learn than a task, so the rank is high.
lora: 64
lr: 5e-4
schedule: cosine
max-length: 512
batch-tokens: 1024
