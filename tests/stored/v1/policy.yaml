format_version: 1
max_length: 64
padding:
  strategy: buckets
  side: left
  multiple_of: 8
  buckets:
  - 16
  - 32
truncation:
  strategy: only_second
  side: left
windows:
  stride: 4
pad_token:
  fallback: add
special_text: escape
