format_version: 1
tokenizer: distilbert/distilgpt2
policy:
  max_length: 8
  padding:
    strategy: longest
    side: null
    multiple_of: null
    buckets: null
  truncation:
    strategy: longest_first
    side: right
  windows: null
  pad_token:
    fallback: eos
  special_text: parse
task:
  name: causal_lm
  text: body
packing:
  max_length: 16
  too_long: split
  max_sequences: null
  concatenate: false
  shuffle: true
  seed: 0
on_invalid: error
keep_columns: []
