# python recipes/tag.py TRAIN_FILE --test TEST_FILE --config configs/tagging.yaml
format_version: 1
max_length: 256
windows:
  stride: 64 # about 32 tokens of context on each side of every scored word
special_text: escape
