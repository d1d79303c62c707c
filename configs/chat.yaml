# python recipes/chat.py DIALOGUES_FILE --config configs/chat.yaml
format_version: 1
max_length: 1024
truncation:
  side: right # a long conversation loses its last turns, so every reply keeps all that came before it
