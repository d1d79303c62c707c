# python recipes/spans.py EXPORT --tag TEXT_FILE --config configs/spans.yaml
format_version: 1
max_length: 128
windows:
  stride: 32 # Some window holds each span of up to 32 tokens whole.
special_text: escape
