"""Generation on the kernels: the decoder, its pages, and the shapes of its passes."""
