format_version: 1
policy:
  max_length: 10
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
model:
  name: The model
  max_length: null
  limit_is_hard: false
  inputs: null
  positions: supplied
  position_pad_id: null
  pooled_column: null
  labels: null
  is_decoder: null
