# python recipes/perplexity.py TEXT_FILE --config configs/perplexity.yaml
format_version: 1
max_length: 1024
windows:
  stride: 512 # the least context that a token has, once past the first window
special_text: escape
