format_version: 1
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
model:
  name: DistilBertForMaskedLM
  max_length: 512
  limit_is_hard: true
  inputs:
  - attention_mask
  - input_ids
  - inputs_embeds
  - labels
  - position_ids
  positions: supplied
  position_pad_id: null
  pooled_column: null
  labels: null
