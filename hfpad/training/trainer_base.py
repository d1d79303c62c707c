from hfpad.training.internals import overriding as overriding
