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
  virtual_tokens: 0
  virtual_columns: 0
  skips_pad_id: false
  counted_id: null
  threshold: null
  position_start: null
  left_difference: null
  right_difference: null
  rows_interact: false
