from hfpad.modeling.padding_free.flat_forward import _scatter_pending as _scatter_pending  # for `hfpad.moved`
