# python recipes/images.py CHATS_FILE --config configs/images.yaml
format_version: 1
max_length: 4096 # with the tokens of the images; a cut takes whole turns, with their images
padding:
  strategy: free # rows that begin with the same image then compute it once
