from hfpad.modeling.padding_free.embeddings import FlatRotary as FlatRotary  # for `hfpad.moved`
