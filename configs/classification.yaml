# python recipes/classify.py TRAIN_FILE --test TEST_FILE --config configs/classification.yaml
format_version: 1
max_length: 128
padding:
  strategy: longest
  side: right # an encoder's classifier reads column 0
truncation:
  strategy: longest_first
  side: right
special_text: escape # a "[SEP]" that someone typed is text
