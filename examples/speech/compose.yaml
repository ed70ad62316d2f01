# A language model that listens, in the three stages of OSUM-Pangu. First the model and the rows:
# headrace compose --config examples/speech/compose.yaml
# python examples/speech/prepare.py MANIFEST.jsonl
llm: HuggingFaceTB/SmolLM2-135M-Instruct
audio-encoder: openai/whisper-tiny
out: runs/speech/0
