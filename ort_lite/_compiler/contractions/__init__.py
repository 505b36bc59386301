"""Finds a program's convolutions and large matrix products, and gives each an algorithm.

For ``np.einsum("nchwij,ocij->nohw", sliding_window_view(np.pad(x, ...), (3, 3), (2, 3)), w)``:

    views          sees that the left operand of the product is windows of x, with a border of zeros
    recognition    describes that as a layer on channels-last data
    lowering       asks the algorithms in turn. The one that takes the layer packs w, with ordinary steps.
    layout         moves the transpose of the result past what follows, so that the next layer cancels it

Nothing here depends on the processor or on a weight's value, so one file of packed weights serves every build.
"""
