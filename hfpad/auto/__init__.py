"""`hfpad.AutoTokenizer`: the stock tokenizer, with a policy that fills in what a call leaves out."""
