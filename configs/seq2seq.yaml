# python recipes/seq2seq.py PAIRS_FILE --config configs/seq2seq.yaml
format_version: 1
max_length: 512 # for sources; --max-target-length is for targets
