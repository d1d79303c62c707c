# python recipes/generate.py PROMPTS_FILE --config configs/generation.yaml
format_version: 1
max_length: 512 # for the prompt; leave the model room for the new tokens
padding:
  side: left # every prompt ends where generation begins
truncation:
  side: left # the end of a prompt matters most
pad_token:
  fallback: eos
