# hfpad prepare CORPUS_FILE --config configs/pretraining.yaml --out packed
format_version: 1
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
policy:
  max_length: 2048
  windows:
    stride: 0 # a long document becomes several sequences, and nothing is cut
  padding:
    strategy: free
  special_text: escape
task:
  name: causal_lm
  text: text
packing:
  max_length: 2048
on_invalid: skip # an empty document has nothing to train on
