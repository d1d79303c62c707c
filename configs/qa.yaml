# python recipes/answer.py DEV_FILE --train TRAIN_FILE --config configs/qa.yaml
format_version: 1
max_length: 384
truncation:
  strategy: only_second # the question stays whole
windows:
  stride: 128 # an answer of up to this many tokens lies whole in some window
